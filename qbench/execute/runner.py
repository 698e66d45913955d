"""Takes a job's measurements on one device, each job in a fresh process, and reports them to a sink."""

from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import WEIGHTS, Job
from qbench.protocols.pool import WorkerPool
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.system.errors import NotFiniteError, TooLargeError
from qbench.workers.client import Server, WorkerDiedError, WorkerError
from qbench_kernels.errors import QbenchError


class Sink(Protocol):
    """Receives a job's progress and results. Its methods may be called from any thread."""

    def progress(self, step: str, done: float) -> None: ...

    def measured(self, step: str, measurement: MeasurementResult) -> None: ...

    def crashed(self, step: str, message: str, detail: str) -> None: ...

    def lost(self, step: str, message: str, detail: str) -> None:
        """Reports a crash in which the process died, so that another attempt may succeed."""


class Executor(Protocol):
    def describe(self) -> dict[str, Any]:
        """The hardware, device, thread count and kernels that jobs will run on; and `code` and `runtimes`, if not
        this process's."""

    def submit(self, job: Job, sink: Sink) -> Callable[[], None]:
        """Returns a function that blocks until the job has ended. The job starts no later than that call."""

    def close(self) -> None:
        """Ends every job and process."""


def wait_for(ended: futures.Future[None]) -> None:
    """Waits in short sleeps. Where a library has set SIGINT to restart system calls, an untimed wait misses Ctrl-C."""
    while not ended.done():
        futures.wait([ended], timeout=0.25)
    ended.result()


class Runner:
    def __init__(self, server: Server, cache: Cache, device: str, threads: int | None = None) -> None:
        self._pool = WorkerPool(server, cache, device, threads)
        self._unloadable: set[str] = set()  # the keys of the float models that failed to load

    def run(self, job: Job, sink: Sink) -> None:
        sink.progress(WEIGHTS, 0)
        with ExitStack() as stack:
            file = None
            with _reporting(WEIGHTS, sink):
                if job.file is not None and job.file.needs_download and job.model_key in self._unloadable:
                    raise QbenchError("it was not downloaded, because the baseline did not load.")
                file = job.file and stack.enter_context(job.file.on_disk(self._pool.cache))
            if job.file is None or file is not None:
                self._measure(replace(job, file=file, earlier=dict(job.earlier)), sink)

    def _measure(self, job: Job, sink: Sink) -> None:
        pool, ready, cell = self._pool, [], None
        for step in (one for one in measurements_of(job) if one.name in job.steps):
            with _reporting(step.name, sink):
                step.prepare(pool)
                ready.append(step)
        with _reporting(WEIGHTS, sink):
            cell = pool.open(job)
        if cell is None:
            self._unloadable.update([job.model_key] if job.scheme is None else [])
            return
        try:
            for step in ready:
                if step.name != WEIGHTS:  # which began with the loading
                    sink.progress(step.name, 0)
                with _reporting(step.name, sink):
                    run = partial(step.run, cell, pool, partial(sink.progress, step.name))
                    job.earlier[step.name] = run() if step.loads_baseline else pool.alone_if_need_be(job, cell, run)
                    sink.measured(step.name, job.earlier[step.name])
                if cell.worker.closed:
                    break
        finally:
            if job.scheme is not None:
                cell.worker.close()

    def close(self) -> None:
        self._pool.close()


@contextmanager
def _reporting(step: str, sink: Sink) -> Iterator[None]:
    """Reports a failure to the sink, so that it stays with its cell."""
    try:
        yield
    except NotFiniteError as error:
        sink.measured(step, MeasurementResult(failure=f"{step}: {error}"))
    except TooLargeError as error:
        sink.measured(step, MeasurementResult(unavailable=str(error), is_provisional=True))
    except WorkerDiedError as error:
        sink.lost(step, str(error), error.detail)
    except WorkerError as error:
        sink.crashed(step, str(error), error.detail)
    except QbenchError as error:
        sink.crashed(step, str(error), "")
