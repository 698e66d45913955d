"""What a measurement is: one step of a cell's job, whose result is cached under a key of its own."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from qbench.protocols.inputs import Windows
from qbench.protocols.jobs import Job
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import plug_ins
from qbench.stats.metrics import task_metrics
from qbench.stats.spec import MetricSpec
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.store.samples import Samples
from qbench.system.errors import ran_out
from qbench.workers.calls import Progress
from qbench.workers.client import WorkerError
from qbench_quantizers.common.errors import QbenchError, at

UNTRAINED = "the weights are random, so it would mean nothing"


class Measurement:
    """A subclass declares `metrics` and `needs`, and writes `measure`. One with other samples overrides the rest.

    `measure` runs in the cell's worker. The other methods run in the parent, and must not import torch.
    """

    metrics: ClassVar[Sequence[MetricSpec]] = ()
    needs: ClassVar[Sequence[type]] = ()  # capabilities, any one of which serves
    uses_text: ClassVar[bool] = True  # whether it reads `windows`
    loads_baseline: ClassVar[bool] = False  # whether `run` deals with the baseline's memory by itself

    def __init__(self, name: str, job: Job) -> None:
        self.name, self.job = name, job

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        """The steps that it adds to a job."""
        return [cls(name, job)]

    @property
    def windows(self) -> Windows:
        """The token ids of [fidelity], once the job runs."""
        assert self.job.windows is not None
        return self.job.windows

    def unavailable(self) -> str | None:
        """Why this cell cannot have it. Its metrics are then null, with that reason."""
        cell = self.job.cell
        if self.uses_text and cell.model.random:
            return UNTRAINED
        if self.needs and cell.capabilities.isdisjoint(self.needs):
            lacking = " or ".join(one.__name__ for one in self.needs)
            return f"it needs {lacking}, which {cell.backend.name} does not offer for this model"
        return "it needs a [fidelity] section" if self.uses_text and self.job.suite.fidelity is None else None

    def key(self) -> Any:
        """What its result depends on besides the code, the model, the scheme and the device, as JSON."""
        return [self.job.data_key if self.uses_text else None, self.job.machine]

    def prepare(self, pool: WorkerPool) -> None:
        """Work that is done before the cell's model is loaded."""

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        result = cell.measure(_measure, self)
        self.job.check_unchanged(pool.cache)
        return result

    def measure(self, model: Any) -> Mapping[str, Any]:
        """For each of `metrics` by name: one value for each window, or a single number."""
        raise NotImplementedError

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        """Adds its samples and metrics to the cell. For the baseline's cell, the two results are one object."""
        if (samples := own.samples.tasks.get(self.name)) is None:
            cell.metrics |= own.missing(plug_ins.metric_names(self.name, self.metrics))
        else:
            cell.samples.tasks[self.name] = samples
            cell.metrics |= task_metrics(self.name, samples, baseline.samples.tasks.get(self.name))


def _measure(model: Any, measurement: Measurement) -> MeasurementResult:
    windows = measurement.windows if measurement.uses_text else None
    positions = list(map(len, windows.scored)) if windows else []
    with at(f'the plug-in measurement "{measurement.name}"'):
        try:
            values = measurement.measure(model)
        except Exception as error:  # a plug-in can fail in any way, also where it runs in the parent's process
            if isinstance(error, QbenchError) or ran_out(error):
                raise
            raise WorkerError(f"{type(error).__name__}: {error}", traceback.format_exc()) from None
        samples = plug_ins.as_samples(measurement.metrics, values, windows.fingerprint if windows else "", positions)
    return MeasurementResult(samples=Samples(tasks={measurement.name: samples}))
