"""What a run knows of one cell while its measurements come in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from qbench.execute.listener import Listener
from qbench.protocols.jobs import FIDELITY, Job
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult


@dataclass
class CellState:
    """Collects one cell's measurements; it is the sink of the cell's job."""

    job: Job
    keys: dict[str, str]
    cache: Cache
    listener: Listener
    measurements: dict[str, MeasurementResult] = field(default_factory=dict)
    crashes: dict[str, str] = field(default_factory=dict)
    detail: str = ""
    wait: Callable[[], None] | None = None

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(step for step in self.keys if step not in self.measurements)

    @property
    def job_left(self) -> Job:
        """The job of the missing steps."""
        earlier = {step: result for step, result in self.measurements.items() if step == FIDELITY}
        return replace(self.job, steps=self.missing, earlier=earlier)

    def progress(self, step: str, done: float) -> None:
        self.listener.progress(self.job.cell_id, step, done)

    def measured(self, step: str, measurement: MeasurementResult) -> None:
        self.measurements[step] = measurement
        # The cause, such as a missing compiler or a lack of memory, may be gone by the next run.
        is_passing = measurement.kernel_faults or measurement.unpaired or measurement.is_provisional
        if self.job.cell.backend.is_cached and not is_passing:
            self.cache.put(self.keys[step], measurement.model_dump(mode="json"))

    def crashed(self, step: str, message: str, detail: str) -> None:
        self.crashes[step] = message
        self.detail = self.detail or detail

    lost = crashed
