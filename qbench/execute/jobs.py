"""An executor runs jobs, and reports their measurements to a sink."""

from collections.abc import Callable
from concurrent import futures
from typing import Any, Protocol

from qbench.protocols.jobs import Job
from qbench.store.measurement_result import MeasurementResult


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
