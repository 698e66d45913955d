"""Runs jobs on this machine: one at a time, or one on each GPU."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from qbench.execute.runner import Runner, Sink, wait_for
from qbench.protocols.jobs import Job
from qbench.store.cache import Cache, digest
from qbench.system import machine
from qbench.workers.calls import LazyModule
from qbench.workers.client import Server, ThisProcess

if TYPE_CHECKING:
    from qbench.system import devices
else:
    devices = LazyModule("qbench.system.devices")

_PARTING_SECONDS = 1  # a thread that is downloading a model cannot be stopped, so it is left behind


def describe_here(server: Server, cache: Cache, device: str, code: str) -> dict[str, Any]:
    runtime = _ask_torch(server, cache, code, devices.describe_runtime, device)
    return machine.hardware() | dict(runtime)


def _ask_torch(server: Server, cache: Cache, code: str, question: Callable[..., Any], *arguments: str) -> Any:
    """Calls `question` in a worker. That takes seconds, so its answer is cached until the machine changes."""

    def ask() -> Any:
        with server.fork() as worker:
            return worker.call(question, *arguments)

    # This process may have set torch's threads, so its answer must never stand for a worker's.
    asked = str(question), arguments, isinstance(server, ThisProcess)
    return cache.remember(digest(asked, code, machine.runtime_settings()), ask)


class LocalExecutor:
    def __init__(
        self,
        server: Server,
        cache: Cache,
        device: str,
        code: str,
        notice: Callable[[str], None] = lambda _: None,
        *,
        spread: bool = False,
    ) -> None:
        """With `spread`, a model may take every GPU, so jobs run one at a time."""
        self._spread = spread
        self._server, self._cache, self._device, self._code, self._notice = server, cache, device, code, notice
        self._only: Runner | None = None
        self._threads: list[threading.Thread] = []
        self._waiting: queue.SimpleQueue[tuple[Job, Sink, Future[None]] | None] = queue.SimpleQueue()
        self._closed = False

    def describe(self) -> dict[str, Any]:
        """The hardware and the device, with one worker's share of the threads."""
        return self._whole | {"threads": max(self._whole["threads"] // len(self._devices), 1)}

    def submit(self, job: Job, sink: Sink) -> Callable[[], None]:
        if len(self._devices) == 1:
            self._only = self._only or Runner(self._server, self._cache, self._devices[0])
            return partial(self._only.run, job, sink)
        if len(self._threads) < len(self._devices):
            runner = Runner(self._server, self._cache, self._devices[len(self._threads)], self.describe()["threads"])
            self._threads.append(threading.Thread(target=self._serve, args=[runner], daemon=True))
            self._threads[-1].start()
        ended: Future[None] = Future()
        self._waiting.put((job, sink, ended))
        return partial(wait_for, ended)

    def close(self) -> None:
        self._closed = True
        self._server.close()
        if self._only is not None:
            self._only.close()
        threads, self._threads = self._threads, []
        for _ in threads:
            self._waiting.put(None)
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return describe_here(self._server, self._cache, self._device, self._code)

    @cached_property
    def _devices(self) -> list[str]:
        if self._whole["devices"] == 1 or self._spread:
            # Left to choose for itself, a worker might not take the device that its figures are stored under.
            return [self._whole["device"] if self._device == "auto" else self._device]
        # A run's figures are stored under one kind of GPU.
        kind = self._whole["device_name"]
        names = _ask_torch(self._server, self._cache, self._code, devices.gpu_names)
        if others := [f"cuda:{index} ({name})" for index, name in enumerate(names) if name != kind]:
            self._notice(f"Cells run on {kind} only, which leaves out {', '.join(others)}. Choose with --device.")
        return [f"cuda:{index}" for index, name in enumerate(names) if name == kind]

    def _serve(self, runner: Runner) -> None:
        for job, sink, ended in iter(self._waiting.get, None):
            if self._closed:
                ended.cancel()
                continue
            try:
                runner.run(job, sink)
            except Exception as error:  # raised again in whoever waits for the job
                ended.set_exception(error)
            else:
                ended.set_result(None)
        runner.close()
