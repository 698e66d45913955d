"""The KL between a backend and the same weights in exact arithmetic."""

from typing import TYPE_CHECKING, Any, Self

from qbench.data import python_docs
from qbench.protocols.jobs import Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import ExactLogits
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import metrics
from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.workers.calls import LazyModule, Progress

if TYPE_CHECKING:
    from qbench.measurements import divergence
else:
    divergence = LazyModule("qbench.measurements.divergence")


class RuntimeCheck(Measurement):
    """The KL between a backend and the same weights in exact arithmetic. With no [fidelity], on built-in text."""

    uses_text = False

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if ExactLogits in job.cell.capabilities else []

    def key(self) -> Any:
        return self.job.data_key if self.job.suite.fidelity else digest(python_docs.evaluation_text())

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        assert self.job.probe is not None
        result = cell.measure(divergence.compare_with_exact, self.job.probe, progress=progress)
        self.job.check_unchanged(pool.cache)
        return result

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        cell.samples.runtime = windows = own.samples.runtime
        cell.metrics |= metrics.runtime_metrics(windows) if windows else own.missing([metrics.RUNTIME_METRIC])
