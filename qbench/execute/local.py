"""Runs jobs on this machine: one at a time, or one on each GPU."""

import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

from qbench.execute import identity
from qbench.execute.jobs import Job, Sink
from qbench.execute.runner import Runner
from qbench.execute.workers import ForkServer
from qbench.store.cache import Cache, digest


def describe_here(server: ForkServer, cache: Cache, device: str, code: str) -> dict[str, Any]:
    """Asking torch takes seconds, so its answer is kept for as long as nothing that bears on it changes."""

    def ask() -> Any:
        with server.fork() as worker:
            return worker.call("qbench.measure.preflight:describe_runtime", device)

    runtime = cache.remember(digest("runtime", code, device, identity.runtime_settings()), ask)
    return identity.hardware() | dict(runtime)


class LocalExecutor:
    def __init__(self, server: ForkServer, cache: Cache, device: str, code: str) -> None:
        self._server, self._cache, self._device, self._code = server, cache, device, code
        self._pool: ThreadPoolExecutor | None = None
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()

    def describe(self) -> dict[str, Any]:
        return describe_here(self._server, self._cache, self._device, self._code)

    def submit(self, job: Job, sink: Sink) -> Callable[[], None]:
        if len(self._runners) == 1:
            return partial(self._runners[0].run, job, sink)
        if self._pool is None:
            self._pool = ThreadPoolExecutor(len(self._runners))
            for runner in self._runners:
                self._idle.put(runner)
        return self._pool.submit(self._run_on_idle_device, job, sink).result

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._server.close()
        if self._pool is not None:
            self._pool.shutdown()
        for runner in self.__dict__.get("_runners", ()):
            runner.close()

    @cached_property
    def _runners(self) -> list[Runner]:
        return [Runner(self._server, self._cache, device) for device in self._devices()]

    def _devices(self) -> list[str]:
        count = self.describe()["devices"]
        return [f"cuda:{index}" for index in range(count)] if count > 1 else [self._device]

    def _run_on_idle_device(self, job: Job, sink: Sink) -> None:
        runner = self._idle.get()
        try:
            runner.run(job, sink)
        finally:
            self._idle.put(runner)
