"""Runs jobs on a Ray cluster: the one at RAY_ADDRESS, the caller's, or one that lasts for the run."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import psutil

from qbench.compat.ray import private_environment
from qbench.execute.cluster.node import ENDED, Event, NodeRequest, installation
from qbench.execute.cluster.shipping import FileSender
from qbench.execute.identity import backend_build
from qbench.execute.local import LocalExecutor
from qbench.execute.runner import Sink, wait_for
from qbench.protocols.jobs import WEIGHTS, Job
from qbench.store.cache import Cache
from qbench.workers.client import log_tail, start_module
from qbench_kernels.errors import QbenchError

_EXIT_SECONDS = 5
_SHORT_PATH = 20  # Ray's sockets lie deep in its folder, and a socket's path holds about 100 bytes
_KNOCK_SECONDS = 5
_CONNECT_SECONDS = 60
_WAIT_SECONDS = 600  # for a device to come free, while the run holds none
_ADDRESS_REMEDY = "Give the head node's host:port or ray://host:port, or unset RAY_ADDRESS to start a local Ray."


@dataclass(frozen=True)
class Settings:
    request: NodeRequest
    wait_seconds: float  # for a device to come free
    address: str | None = None
    runtime_env: dict[str, Any] | None = None
    runtime: dict[str, Any] | None = None  # this machine's, when the gateway is to start a Ray on it


class GatewayClient:
    """Starts the gateway process, exchanges messages with it, and ends it."""

    def __init__(self, settings: Settings) -> None:
        parent = None if len(tempfile.gettempdir()) <= _SHORT_PATH else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="qbench-", dir=parent)
        environment = {"RAY_ENABLE_AUTO_CONNECT": "0"} | (private_environment() if settings.address is None else {})
        started = start_module("qbench.execute.cluster.gateway", environment, self._folder)
        self._process, self._socket, self._log = started
        self._connection = Connection(os.dup(self._socket.fileno()))
        self.send(settings)

    def send(self, message: object) -> None:
        with suppress(OSError):  # a dead gateway is reported on receiving
            self._connection.send(message)

    def receive(self, seconds: float | None = None) -> tuple[str, Any]:
        """Returns the next message's kind and payload. A timeout or a dead gateway gives the kind "failed"."""
        try:
            if not self._connection.poll(seconds):
                return "failed", f"there was no answer in {seconds:g} s"
            kind, payload = self._connection.recv()
        except (EOFError, OSError):
            return "failed", f"Ray's driver exited{self._last_output()}"
        return kind, payload

    def close(self) -> None:
        started = []
        if self._process.poll() is None:
            with suppress(psutil.Error):
                gateway = psutil.Process(self._process.pid)
                started = [gateway, *gateway.children(recursive=True)]
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that is receiving
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        end_processes(started)
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        for resource in (self._connection, self._socket, self._log):
            resource.close()

    def _last_output(self) -> str:
        with suppress(OSError, ValueError, IndexError):
            return ": " + log_tail(self._log).strip().splitlines()[-1].rstrip(".")
        return ""


def end_processes(processes: list[psutil.Process]) -> None:
    """Kills each process and waits for it. Ray's processes leave their parent's group, so a group kill misses them."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


class RayExecutor:
    def __init__(
        self,
        here: LocalExecutor,
        cache: Cache,
        device: str,
        code: str,
        sender: FileSender,
        notice: Callable[[str], None],
        runtimes: tuple[str, ...] = (),
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise QbenchError("--executor ray: Ray is not installed. Run `pip install 'ray>=2.61,<3'`.")
        if ":" in device:
            raise QbenchError(f"--device {device}: with --executor ray, Ray gives out the GPUs. Use --device cuda.")
        self._here, self._cache, self._code, self._sender, self._notice = here, cache, code, sender, notice
        request = NodeRequest(device, cache.reuse, installation(cache), runtimes)
        self._settings = Settings(request, _WAIT_SECONDS, *_existing_cluster())
        self._gateway: GatewayClient | None = None
        self._lock = threading.Lock()
        self._running: dict[str, tuple[Sink, Future[None]]] = {}
        self._failure: str | None = None

    def describe(self) -> dict[str, Any]:
        return dict(self._runtime)

    def submit(self, job: Job, sink: Sink) -> Callable[[], None]:
        if self._gateway is None:
            request = replace(self._settings.request, device=self._runtime["device"])
            self._connect(replace(self._settings, request=request, runtime=self._runtime))
        assert self._gateway is not None
        job_files = None if self._settings.address is None else self._sender.files_of(job)
        ended: Future[None] = Future()
        with self._lock:
            self._running[job.cell_id] = sink, ended
        self._gateway.send((job, job_files))
        if self._failure is not None:
            self._fail_all(self._failure)
        return partial(wait_for, ended)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, {}
        for _, ended in running.values():
            ended.cancel()
        gateway, self._gateway = self._gateway, None
        if gateway is not None:
            gateway.close()

    @cached_property
    def _runtime(self) -> dict[str, Any]:
        if self._settings.address is None:  # so a run that finds everything in the cache starts no Ray
            request = self._settings.request
            builds = {name: backend_build(name, self._cache, request.device) for name in request.runtimes}
            return self._here.describe() | {"code": self._code, "runtimes": builds}
        _check_reachable(self._settings.address)
        return self._connect(self._settings)

    def _connect(self, settings: Settings) -> dict[str, Any]:
        self._gateway = gateway = GatewayClient(settings)
        kind, payload = gateway.receive(_CONNECT_SECONDS)
        if kind == "failed" and settings.address is None:
            raise QbenchError(f"--executor ray: a local Ray did not start: {payload}. Use --executor local.")
        if kind == "failed":
            raise QbenchError(f"cannot connect to Ray at {settings.address}: {payload}. {_ADDRESS_REMEDY}")
        while kind != "ready":
            kind, payload = gateway.receive()
            if kind == "failed":
                raise QbenchError(f"--executor ray: {payload}.")
            if kind == "notice":
                self._notice(payload)
        threading.Thread(target=self._listen, args=[gateway], daemon=True).start()
        return dict(payload)

    def _listen(self, gateway: GatewayClient) -> None:
        try:
            while (message := gateway.receive())[0] != "failed":
                if message[0] == "notice":
                    self._notice(message[1])
                else:
                    self._deliver(*message[1])
        except Exception as error:  # no job may be left waiting
            message = "failed", f"{type(error).__name__}: {error}"
        self._failure = f"the connection to the Ray cluster was lost: {message[1]}."
        self._fail_all(self._failure)

    def _deliver(self, cell_id: str, event: Event) -> None:
        with self._lock:
            if cell_id not in self._running:
                return
            sink, ended = self._running[cell_id]
            try:
                if event != ENDED:
                    getattr(sink, event[0])(*event[1])
                    return
                ended.set_result(None)
            except Exception as error:  # such as a full disk; raised again in whoever waits for the job
                ended.set_exception(error)
            del self._running[cell_id]

    def _fail_all(self, why: str) -> None:
        for cell_id in list(self._running):
            self._deliver(cell_id, ("crashed", (WEIGHTS, why, "")))
            self._deliver(cell_id, ENDED)


def _existing_cluster() -> tuple[str | None, dict[str, Any] | None]:
    """Returns the address of the cluster to join, if any, and the runtime environment that the caller gave it."""
    if address := os.environ.get("RAY_ADDRESS", "").strip():
        return None if address == "local" else address, None
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        context = ray.get_runtime_context()
        return context.gcs_address, dict(context.runtime_env) or None
    return None, None


def _check_reachable(address: str) -> None:
    """Refuses an address where nothing listens. Ray itself would retry a closed port for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _KNOCK_SECONDS).close()
    except ValueError:
        raise QbenchError(f'RAY_ADDRESS: "{address}" is not the address of a cluster. {_ADDRESS_REMEDY}') from None
    except OSError as error:
        raise QbenchError(f"cannot connect to Ray at {address}: {error.strerror or error}. {_ADDRESS_REMEDY}") from None
