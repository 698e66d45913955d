"""A real Ray cluster on loopback, whose nodes cannot read the driver's files. Run as a script, this is its keeper."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from qbench.compat.ray import private_environment, without_api_server
from qbench.execute.cluster.executor import end_processes

# Every Python process of a node starts with this. A checkpoint that holds doomed-vocab.txt kills whichever worker loads
# it. Only files that loading may read go to a node, hence the name.
_SITE = """
import os, signal, sys

def guard(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir") and isinstance(arguments[0], (str, os.PathLike)):
        path = os.path.abspath(arguments[0])
        if path.startswith({hidden!r}):
            raise PermissionError(13, "on the driver's disk", path)
        loading = "qbench.workers.server" in sys.orig_argv and path.endswith("/config.json")
        if loading and os.path.exists(os.path.join(os.path.dirname(path), "doomed-vocab.txt")):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(guard)
"""

# Ray hands out a node's GPUs whether or not they exist. These compute on the CPU, and note which of them did.
_PRETEND_GPUS = """
if any(part.endswith("default_worker.py") for part in sys.orig_argv):
    from qbench.execute.cluster import node
    from qbench.system import machine

    class Runner(node.Runner):
        def __init__(self, server, cache, device, threads):
            super().__init__(server, cache, "cpu", threads)

        def run(self, job, sink):
            with open({log!r}, "a") as log:
                print(os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], file=log)
            super().run(job, sink)

    card = dict(device="cuda", device_name={name!r}, devices=1, threads=2, kernels="pretend")
    node.Runner, node.describe_here = Runner, lambda *_: machine.hardware() | card
"""


class Cluster:
    """Its head offers no CPUs, so at first it can run nothing."""

    def __init__(self, hidden: Path):
        self.folder, self._hidden = Path(tempfile.mkdtemp(prefix="qb", dir="/tmp")), hidden
        self.environment = private_environment() | {"RAY_TMPDIR": str(self.folder)}
        self.nodes = set()
        paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        own = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "HF_HOME": str(self.folder / "hub")}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "HF_"))}
        self._environment = inherited | self.environment | own
        self._keeper = subprocess.Popen(
            [sys.executable, __file__],
            env=self._environment,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.environment["RAY_ADDRESS"] = self._answer()

    def cache(self, name):
        return self.folder / name / "cache"

    def add(self, name, cpus, gpus=0, gpu_name=None, packages=None):
        """`packages` are versions that the node claims to have installed."""
        site = self.folder / name / "site"
        site.mkdir(parents=True, exist_ok=True)
        pretence = _PRETEND_GPUS.format(name=gpu_name, log=str(self.folder / name / "gpus.log")) if gpus else ""
        (site / "sitecustomize.py").write_text(_SITE.format(hidden=str(self._hidden)) + pretence)
        for package, version in (packages or {}).items():
            (record := site / f"{package}-{version}.dist-info").mkdir(exist_ok=True)
            (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        paths = os.pathsep.join([str(site), self._environment["PYTHONPATH"]])
        environment = {"PYTHONPATH": paths, "QBENCH_CACHE": str(self.cache(name))}
        self._order({"add": name, "cpus": cpus, "gpus": gpus, "environment": environment})
        self.nodes.add(name)

    def remove(self, name, graceful=True):
        self._order({"remove": name, "graceful": graceful})
        self.nodes.remove(name)

    def processes(self, title):
        """Those of this cluster's own processes whose command line holds the text."""
        found = []
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            try:
                found += [process] if title in " ".join(process.cmdline()) else []
            except psutil.Error:
                continue
        return found

    def close(self):
        keeper = psutil.Process(self._keeper.pid)
        end_processes([keeper, *keeper.children(recursive=True)])
        self._keeper.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _order(self, order):
        print(json.dumps(order), file=self._keeper.stdin, flush=True)
        self._answer()

    def _answer(self):
        for line in self._keeper.stdout:
            if line.startswith("answer "):
                return line.split()[1]
        raise RuntimeError("the test cluster's keeper has died")


def _keep():
    from ray.cluster_utils import Cluster as RayCluster

    plain = {"resources": {"TPU": 0}, "include_dashboard": False, "include_log_monitor": False}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
    head = plain | {"num_cpus": 0, "no_monitor": True, "_system_config": quick}
    with without_api_server():
        cluster, nodes = RayCluster(initialize_head=True, head_node_args=head), {}
    print("answer", cluster.address, flush=True)
    for order in map(json.loads, sys.stdin):
        if "add" in order:
            os.environ.update(order["environment"])
            nodes[order["add"]] = cluster.add_node(num_cpus=order["cpus"], num_gpus=order["gpus"], **plain)
        else:
            cluster.remove_node(nodes.pop(order["remove"]), allow_graceful=order["graceful"])
        print("answer done", flush=True)


if __name__ == "__main__":
    _keep()
