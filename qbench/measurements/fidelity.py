"""The measurements that compare a cell's outputs with a reference: the baseline's, or exact arithmetic's."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from qbench.artifacts.models import ModelRef
from qbench.data import python_docs
from qbench.measurements.precision import shortfall
from qbench.protocols.jobs import Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import ExactLogits, Forward, Logits, TopTokens, TorchModule
from qbench.protocols.pool import BaselineTooLargeError, Running, WorkerPool
from qbench.stats import intervals, metrics
from qbench.store.cache import digest, hash_file
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.workers.calls import LazyModule, Progress
from qbench.workloads.registry import get_workload

if TYPE_CHECKING:
    from qbench.measurements import divergence
    from qbench.workloads.items import scoring
else:
    divergence = LazyModule("qbench.measurements.divergence")
    scoring = LazyModule("qbench.workloads.items.scoring")

_NOT_GIVEN = Metric(value=None, reason="the data has no labels, or too few items, for this score")


class AgainstReference(Measurement):
    """Compares a cell's outputs with the baseline's, which are recorded once in the cache."""

    def record(self, baseline: Running, path: Path, progress: Progress) -> MeasurementResult:
        """Writes the baseline's outputs to `path`, and returns its own result."""
        raise NotImplementedError

    def compare(self, cell: Running, path: Path, progress: Progress) -> MeasurementResult:
        raise NotImplementedError

    def key(self) -> Any:
        return self.job.data_key

    def prepare(self, pool: WorkerPool) -> None:
        """Records a missing reference before the cell loads, so that the two need not fit in memory together."""
        if self.job.scheme is not None and not self._is_recorded(pool):
            with pool.baseline(self.job) as baseline:
                self._record(baseline, pool, lambda _: None)

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        if self.job.scheme is None:
            return self._record(cell, pool, progress)
        result = self.compare(cell, self._reference(pool), progress)
        if self.job.cell.has_own_backend or self.job.items.fingerprints:  # some of its files were read only now
            self.job.check_unchanged(pool.cache)
        return result

    def _reference(self, pool: WorkerPool) -> Path:
        return pool.cache.folder / "references" / digest("reference", self.job.model_key, self.job.data_key)

    def _is_recorded(self, pool: WorkerPool) -> bool:
        path = self._reference(pool)
        return path.is_file() and hash_file(path) == pool.cache.get(path.name)

    def _record(self, baseline: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        result = self.record(baseline, path := self._reference(pool), progress)
        if self.job.items.fingerprints:  # its processor was read only now
            self.job.check_unchanged(pool.cache)
        pool.cache.put(path.name, hash_file(path))
        return result


class Fidelity(AgainstReference):
    """KL, top-1 agreement and perplexity on a text."""

    needs: ClassVar[Sequence[type]] = (Logits,)
    _head: Path | None = None  # the baseline's output head, where the cell's own may differ
    _is_unpaired = False

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.suite.fidelity and TopTokens not in job.cell.capabilities else []

    @property
    def precision(self) -> float | None:
        """That at which the cell may stop. The baseline scores every window, since any cell may need them all."""
        section = self.job.suite.fidelity
        return section.precision_share if section and self.job.scheme else None

    def key(self) -> Any:
        if self.precision is None:
            return super().key()
        return [super().key(), self.precision, hash_file(Path(intervals.__file__))]  # they decide where it stops

    def prepare(self, pool: WorkerPool) -> None:
        job = self.job
        try:
            super().prepare(pool)
            if job.own_head and TorchModule in job.cell.capabilities:
                self._head = self._baseline_head(pool)
        except BaselineTooLargeError:
            if TorchModule not in job.cell.capabilities:  # no figure of such a cell does without the float model
                raise
            self._is_unpaired = True

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        if self.job.model_key:
            return super().run(cell, pool, progress)
        with pool.baseline(self.job) as baseline:  # both are in this process, and nothing of theirs is cached
            floats = baseline.model
        # Outside that block, which would put the cell's own failure down to the baseline.
        return cell.measure(divergence.compare_with, self.windows, floats, progress, self.precision)

    def record(self, baseline: Running, path: Path, progress: Progress) -> MeasurementResult:
        return baseline.measure(divergence.record_reference, self.windows, path, progress=progress)

    def compare(self, cell: Running, path: Path, progress: Progress) -> MeasurementResult:
        if self._is_unpaired:
            return cell.measure(divergence.measure_losses, self.windows, progress=progress).without_baseline()
        return cell.measure(
            divergence.compare_with_reference,
            self.windows,
            path,
            self._head,
            progress=progress,
            precision=self.precision,
        )

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        section = self.job.suite.fidelity
        assert section is not None
        cell.samples.fidelity, cell.samples.losses = own.samples.fidelity, own.samples.losses
        if own.samples.fidelity is not None:
            cell.metrics |= metrics.fidelity_metrics(own.samples.fidelity, baseline.samples.fidelity)
        else:
            cell.metrics |= own.missing(metrics.fidelity_metric_names(section.protocol))
        if own.samples.losses is not None:
            cell.metrics["perplexity"] = metrics.perplexity(own.samples.losses)
        if not own.unavailable:
            cell.protocol["fidelity"] = {"text": section.text_name, **own.protocol}
        if section.precision and own.samples.fidelity is not None:
            most = baseline.protocol.get("tokens", own.protocol["tokens"])
            cell.protocol["fidelity"] |= {"precision": section.precision, "max_tokens": most}
            if self.precision and not own.samples.fidelity.stopped_early:
                is_whole_text = most + section.context <= section.tokens
                cell.notices += shortfall(cell.metrics["kl"], self.precision, most, is_whole_text)

    def _baseline_head(self, pool: WorkerPool) -> Path:
        return pool.cache.keep_file("heads", self.job.model_key, partial(self._record_head, pool))[0]

    def _record_head(self, pool: WorkerPool, path: Path) -> dict[str, Any]:
        with pool.baseline(self.job) as baseline:
            baseline.model.record_head(path)
        return {}


class Items(AgainstReference):
    """KL and the workload's own scores, on the items of a classifier or an embedder."""

    needs, uses_text = (Forward,), False

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.cell.model.data else []

    def unavailable(self) -> str | None:
        return self.job.items.unavailable or super().unavailable()

    def record(self, baseline: Running, path: Path, progress: Progress) -> MeasurementResult:
        return baseline.measure(scoring.record_reference, path, progress=progress)

    def compare(self, cell: Running, path: Path, progress: Progress) -> MeasurementResult:
        return cell.measure(scoring.compare_with_reference, path, progress=progress)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        names, samples, floats = item_metrics(self.job.cell.model), own.samples, baseline.samples
        if not samples.tasks:
            cell.metrics |= own.missing(names)
            return
        cell.samples.fidelity, cell.protocol["fidelity"], found = samples.fidelity, own.protocol, dict[str, Metric]()
        cell.samples.tasks |= samples.tasks
        if samples.fidelity is not None:
            found |= metrics.fidelity_metrics(samples.fidelity, floats.fidelity)
            if own is not baseline:
                found["top1_agreement"] = metrics.item_agreement(samples.fidelity)
        for name, task in samples.tasks.items():
            found |= metrics.task_metrics(name, task, floats.tasks.get(name))
            if own is baseline and samples.fidelity is None:  # it is compared with itself
                exact = (f"{name}.{key}" for key, score in task.scores.items() if score.value == 1)
                found |= dict.fromkeys(exact, Metric(value=1.0, low=1.0, high=1.0))
        cell.metrics |= {name: found.get(name, _NOT_GIVEN) for name in names}


def item_metrics(model: ModelRef) -> list[str]:
    """The names of the metrics that the model's `data` gives."""
    if model.data is None:
        return []
    workload, task = get_workload(str(model.workload)), model.data.task
    if workload.output != "logits":
        return [f"{task}.{score}{form}" for score in workload.scores for form in ("", ".delta")]
    return ["kl", "kl_p99", "top1_agreement", *metrics.task_metric_names(task, list(workload.scores))]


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
