"""What runs in Ray's workers. Like the local executor, they leave the measuring to forked processes."""

import os
import platform
import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import qbench_kernels
import qbench_quantizers
from qbench import _version
from qbench.execute import identity
from qbench.execute.cluster.shipping import FileSet, JobFiles, NodeFileCache
from qbench.execute.local import describe_here
from qbench.execute.runner import Runner
from qbench.protocols.jobs import WEIGHTS, Job
from qbench.store.cache import Cache, digest
from qbench.system.machine import library_versions
from qbench.workers.client import ForkServer
from qbench_kernels.errors import QbenchError

Event = tuple[str, tuple[Any, ...]]  # the name of a Sink's method and its arguments, or ENDED
ENDED: Event = ("ended", ())

_HARDWARE_FIELDS = ("cpu", "cores", "threads", "device", "device_name", "kernels", "driver", "cuda", "code", "runtimes")


@dataclass(frozen=True)
class NodeRequest:
    """What the driver asks of every node."""

    device: str
    reuse: bool
    installation: dict[str, str]
    runtimes: tuple[str, ...] = ()  # those besides torch that cells run in


def installation(cache: Cache) -> dict[str, str]:
    """Returns the versions that a node must share with the driver. The compiled core may differ."""
    folders = [Path(str(package.__file__)).parent for package in (_version, qbench_quantizers, qbench_kernels)]
    source = digest([cache.files_digest(folder, folder.rglob("*.py")) for folder in folders])[:8]
    versions = {"qbench": f"{_version.__version__} (source {source})", "Python": platform.python_version()}
    return versions | library_versions()


def hardware_key(runtime: dict[str, Any]) -> str:
    """Returns a key that is equal for nodes whose figures may be stored under the same keys."""
    return digest([runtime.get(key) for key in _HARDWARE_FIELDS])


def describe_hardware(runtime: dict[str, Any]) -> str:
    gpu = f"{runtime['device_name']}, " if runtime["device_name"] else ""
    gpu += f"driver {runtime['driver']}, " if runtime.get("driver") else ""
    threads = f"{runtime['threads']} of {runtime['cores']} cores"
    builds = filter(None, runtime["runtimes"].values())
    runtimes = "".join(f", {one['version']} build {one['fingerprint'][:6]}" for one in builds)
    return f"{gpu}{runtime['cpu']}, {threads}, {runtime['kernels']} kernels, build {runtime['code'][:6]}{runtimes}"


def probe(request: NodeRequest) -> dict[str, Any]:
    """Describes the node without reserving any of it."""
    _undo_ray_setting("OMP_NUM_THREADS")
    _undo_ray_setting("CUDA_VISIBLE_DEVICES")
    with ForkServer() as server:
        return _describe(request, server, Cache(reuse=request.reuse))


class DeviceActor:
    """An actor that holds one device: a GPU, or all of a node's CPUs."""

    def __init__(self) -> None:
        _undo_ray_setting("OMP_NUM_THREADS")
        self._server, self._sink = ForkServer(), _QueueSink()

    def granted(self) -> None:
        """Answers as soon as Ray has found room for the actor."""

    def open(self, request: NodeRequest, wanted: dict[str, Any]) -> None:
        """Refuses unless this is the hardware that the run's figures are stored under."""
        cache = Cache(reuse=request.reuse)
        found = _describe(request, self._server, cache)
        found["threads"] = min(found["threads"], wanted["threads"])
        if hardware_key(found) != hardware_key(wanted):
            raise QbenchError(f"it is {describe_hardware(found)}, and this run measures on {describe_hardware(wanted)}")
        self._node_files = NodeFileCache(cache)
        self._runner = Runner(self._server, cache, request.device, wanted["threads"])

    def missing(self, file_sets: list[FileSet]) -> list[list[str]]:
        self._node_files.discard()
        return [self._node_files.missing(file_set) for file_set in file_sets]

    def receive(self, key: str, name: str, content: str, chunk: bytes) -> None:
        self._node_files.receive(key, name, content, chunk)

    def start(self, job: Job, job_files: JobFiles | None) -> None:
        """Starts a job. `job_files` is None on the driver's own machine, which has the files already."""
        job = job if job_files is None else self._node_files.relocate(job, job_files)
        threading.Thread(target=self._sink.report, args=[self._runner.run, job], daemon=True).start()

    def events(self) -> list[Event]:
        """Returns the new events. It sleeps until there are some, and so takes no time from a cell being timed."""
        return self._sink.take()


class _QueueSink:
    """A job's sink that queues each call as an event, for the driver to fetch."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def report(self, run: Callable[[Job, "_QueueSink"], None], job: Job) -> None:
        try:
            run(job, self)
        except Exception as error:  # no one else would see it
            self.crashed(WEIGHTS, f"{type(error).__name__}: {error}", traceback.format_exc())
        finally:
            self._events.put(ENDED)

    def take(self) -> list[Event]:
        events = [self._events.get()]
        while not self._events.empty():
            events.append(self._events.get())
        return events

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: self._events.put((method, arguments))


def _describe(request: NodeRequest, server: ForkServer, cache: Cache) -> dict[str, Any]:
    ours, theirs = installation(cache), request.installation
    differences = [
        f"{name} {ours.get(name, 'missing')} where the driver has {theirs.get(name, 'none')}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if differences:
        raise QbenchError(f"it has {', and '.join(differences)}. Install the same on both")
    code = identity.code_fingerprint(cache)
    system = f"{platform.system()} {platform.machine()}"
    builds = {name: identity.backend_build(name, cache, request.device) for name in request.runtimes}
    return describe_here(server, cache, request.device, code) | {"code": code, "platform": system, "runtimes": builds}


def _undo_ray_setting(name: str) -> None:
    """Restores a variable that Ray sets from a task's reservation to its value in the raylet, this worker's parent."""
    os.environ.pop(name, None)
    with suppress(psutil.Error, KeyError):
        os.environ[name] = psutil.Process(os.getppid()).environ()[name]
