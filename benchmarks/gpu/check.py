"""`make gpu-check`: the tests of tests/gpu on the device, then the benchmarks of this folder, into one JSON file.

It needs no install and no network. The exit code is 1 if a test or a benchmark fails. A missed target is only reported,
since the targets are for an H100.
"""

import argparse
import importlib
import importlib.util
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / folder) for folder in ("", "kernels", "quantizers")]
BENCHMARKS = "model", "layers", "products", "w8a8", "encode_triton", "encode_ggml"
WORKERS = min(os.cpu_count() or 1, 16)
# These need no GPU, and CI runs them.
HOST_TESTS = "*test_compiles*", "*test_check_command.py", "*test_cuda_build.py", "*test_cuda_on_the_host.py"


def run_tests(scratch):
    report = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir=tests/gpu", "-q", f"--junit-xml={report}"]
    command += ["--tb=short", "--durations=10", "-p", "no:benchmark"]
    command += [f"--ignore-glob={pattern}" for pattern in HOST_TESTS]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(WORKERS), "--dist=worksteal"]
    code = subprocess.run(command, cwd=ROOT, check=False).returncode
    return {"exit_code": code, **read_tests(report)}


def read_tests(report):
    found = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = f"{case.get('classname')}::{case.get('name')}"
        outcome = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if outcome is None:
            found["passed"] += 1
        else:
            found["skipped" if outcome.tag == "skipped" else "failed"][name] = outcome.get("message")
    return found


def compile_kernels(scratch):
    jobs = [job for name in ("layers", "products") for job in importlib.import_module(name).compile_jobs()]
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        for job in jobs:
            pool.submit(job)  # A failure shows again in its benchmark.
    # What was tuned while processes shared the GPU is left behind.
    (scratch / "tuning").mkdir(exist_ok=True)
    (scratch / "tuning").rename(scratch / "contended")


def run_benchmarks(names, report):
    found = report.benchmarks
    for name in names:
        try:
            module = importlib.import_module(name)
            if missing := [need for need in getattr(module, "NEEDS", ()) if not importlib.util.find_spec(need)]:
                found["skipped"][name] = f"needs {', '.join(missing)}"
                continue
            for row in module.measure():
                found["rows"].append(row)
                report.save()
        except Exception:
            found["failed"][name] = traceback.format_exc()


class Report:
    """The JSON file. Until the run has ended it says that it has not passed, and holds what is known so far."""

    def __init__(self, path):
        self._path, self._started = path, time.monotonic()
        self.benchmarks = {"rows": [], "failed": {}, "skipped": {}}
        self.head, self.tests = {"finished": False, "passed": False}, None
        self.save()

    def save(self):
        from targets import judge

        self.head["seconds"] = round(time.monotonic() - self._started)
        self.targets = judge(self.benchmarks["rows"])
        whole = self.head | {"targets": self.targets, "tests": self.tests, "benchmarks": self.benchmarks}
        draft = self._path.with_name(f".{self._path.name}.partial")
        draft.write_text(json.dumps(whole, indent=1) + "\n")
        draft.replace(self._path)


def environment():
    import torch
    import triton

    return {
        "gpu": torch.cuda.get_device_name(),
        "capability": torch.cuda.get_device_capability(),
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
        "cpus": os.cpu_count(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"))
    out = parser.parse_args().out
    # Asking through NVML leaves CUDA unstarted, so that this process can still fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if not (
        all(map(importlib.util.find_spec, ("torch", "triton"))) and importlib.import_module("torch").cuda.is_available()
    ):
        print(f"gpu-check: {sys.executable} needs a CUDA GPU, a CUDA build of torch, and Triton.", file=sys.stderr)
        return 4
    out.parent.mkdir(parents=True, exist_ok=True)
    sys.path[1:1] = SOURCES
    os.environ["PYTHONPATH"] = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
    report = Report(out)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"QBENCH_CACHE": folder, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
        report.tests = run_tests(Path(folder))
        report.save()
        compile_kernels(Path(folder))
        report.head["environment"] = environment()
        run_benchmarks(BENCHMARKS, report)
    passed = report.tests["exit_code"] == 0 and not report.benchmarks["failed"]
    report.head |= {"finished": True, "passed": passed}
    report.save()

    print(*report.benchmarks["failed"].values(), sep="\n")
    for target in report.targets:
        figures = ", ".join(f"{name} {value:.2f}" for name, value in target["found"].items())
        print(f"{'met' if target['met'] else 'MISSED':6} {target['what']}, at least {target['least']}: {figures}")
    print(f"{'Passed' if passed else 'FAILED'} in {report.head['seconds']} s. Wrote {out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
