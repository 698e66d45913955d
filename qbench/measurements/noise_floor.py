"""The noise floor: the KL that running the float model in bfloat16 causes by itself."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from qbench.measurements.fidelity import Fidelity
from qbench.protocols.inputs import FLOAT, Artifact, Windows
from qbench.protocols.jobs import Job
from qbench.protocols.models import TorchModule
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import intervals, metrics
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.store.samples import Samples
from qbench.system.errors import NotFiniteError, OutOfMemoryError
from qbench.workers.calls import LazyModule, Progress
from qbench.workers.client import WorkerError

if TYPE_CHECKING:
    from qbench.measurements import divergence
else:
    divergence = LazyModule("qbench.measurements.divergence")

_DTYPE = "bfloat16"
_WINDOWS, _MOST_WINDOWS = 8, 32


class NoiseFloor(Fidelity):
    """Loads the baseline a second time, in bfloat16, and compares it with the stored logits as if it were a scheme."""

    loads_baseline = True

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        if job.scheme is not None or (section := job.suite.fidelity) is None:
            return []
        by_default = job.has_records and TorchModule in job.cell.capabilities
        return [cls(name, job)] if (by_default if section.noise_floor is None else section.noise_floor) else []

    def unavailable(self) -> str | None:
        if TorchModule not in self.job.cell.capabilities:
            return f"{self.job.cell.backend.name} cannot run the model in {_DTYPE}"
        if not self.job.model_key:
            return f"a model in memory cannot be loaded again in {_DTYPE}"
        return super().unavailable()

    def key(self) -> Any:
        return self.job.data_key

    def prepare(self, pool: WorkerPool) -> None:
        """Nothing: what it needs of the baseline is taken from the cell, once that is loaded."""

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        if (weights := cell.weights().weights) is not None and weights.dtype == _DTYPE:
            return MeasurementResult(unavailable=f"the baseline already runs in {_DTYPE}")
        if not self._is_recorded(pool):
            self._record(cell, pool, lambda _: None)
        job, head = self.job, self._baseline_head(pool)
        narrow = replace(job, source=replace(job.source, ref=replace(job.source.ref, dtype=_DTYPE)))
        windows, path = _first_windows(self.windows), self._reference(pool)
        cell.model.release()
        try:
            with pool.load(narrow, Artifact(FLOAT, pool.options(job).folder)) as copy:
                found = copy.measure(divergence.compare_with_reference, windows, path, head, progress=progress)
        except NotFiniteError as error:
            return MeasurementResult(unavailable=f"in {_DTYPE}, {error}")
        except OutOfMemoryError:
            return MeasurementResult(unpaired=f"a copy in {_DTYPE} does not fit in memory beside the baseline")
        except WorkerError as error:  # the baseline's own figures are sound without it
            return MeasurementResult(unpaired=f"the model failed in {_DTYPE}: {error}")
        protocol = {"dtype": _DTYPE, "tokens": found.protocol["tokens"], "windows": len(windows.ids)}
        return MeasurementResult(samples=Samples(noise_floor=found.samples.fidelity), protocol=protocol)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        cell.samples.noise_floor = samples = own.samples.noise_floor
        if samples is None:
            cell.metrics |= own.missing([metrics.NOISE_FLOOR_METRIC])
        else:
            cell.metrics[metrics.NOISE_FLOOR_METRIC] = intervals.positive_mean(samples.kl, samples.positions)
            cell.protocol["noise floor"] = own.protocol


def _first_windows(windows: Windows) -> Windows:
    """Few, since many CPUs are slow in bfloat16. Records of unequal length count for less, so it takes more of them."""
    sizes = list(map(len, windows.scored))
    counts = range(_WINDOWS, min(len(sizes), _MOST_WINDOWS) + 1)
    return windows.head(next((n for n in counts if intervals.effective_count(n, sizes[:n]) >= _WINDOWS), _MOST_WINDOWS))
