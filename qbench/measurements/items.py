"""KL and the workload's own scores, on the items of a classifier or an embedder."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from qbench.artifacts.models import ModelRef
from qbench.measurements.fidelity import AgainstReference
from qbench.protocols.jobs import Job
from qbench.protocols.models import Forward
from qbench.protocols.pool import Running
from qbench.stats import metrics
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.workers.calls import LazyModule, Progress
from qbench.workloads.registry import get_workload

if TYPE_CHECKING:
    from qbench.workloads.items import scoring
else:
    scoring = LazyModule("qbench.workloads.items.scoring")

_NOT_GIVEN = Metric(value=None, reason="the data has no labels, or too few items, for this score")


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
