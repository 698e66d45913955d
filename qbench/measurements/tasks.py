"""The scores of one of lm-eval's tasks."""

from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from qbench.data.task_index import TaskEntry
from qbench.protocols.jobs import Job, task_step
from qbench.protocols.measurement import UNTRAINED, Measurement
from qbench.protocols.models import Logits, TopTokens, TorchModule
from qbench.protocols.pool import Running, WorkerPool
from qbench.stats import metrics
from qbench.stats.choices import ANSWER_KL
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.workers.calls import LazyModule, Progress

if TYPE_CHECKING:
    from qbench.measurements.harness import tasks
else:
    tasks = LazyModule("qbench.measurements.harness.tasks")


class Task(Measurement):
    needs, uses_text = (TorchModule, Logits, TopTokens), False

    def __init__(self, entry: TaskEntry, job: Job) -> None:
        super().__init__(task_step(entry.name), job)
        self._entry = entry

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(entry, job) for entry in job.task_entries]

    def unavailable(self) -> str | None:
        if self.job.cell.model.random:
            return UNTRAINED
        return self.job.tasks[self.name].unavailable or super().unavailable()

    def key(self) -> Any:
        task = self.job.tasks[self.name]
        return [task.fingerprint, task.scoring]

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        result = cell.measure(tasks.score_task, self.job.tasks[self.name], progress=progress)
        self.job.check_unchanged(pool.cache)  # the tokenizer was read only now
        if self.job.scheme is not None:  # the questions are kept once, with the baseline
            for answer in chain.from_iterable(result.answers.values()):
                answer.question = answer.expected = ""
        return result

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        for name, task in own.samples.tasks.items():
            floats = baseline.samples.tasks.get(name)
            paired = baseline.choices.get(name) if floats and floats.fingerprint == task.fingerprint else None
            answer_kl, items = metrics.answer_kl(task.fingerprint, own.choices.get(name), paired)
            cell.samples.tasks[name] = task.model_copy(update={"choices": items})
            cell.metrics |= metrics.task_metrics(name, task, floats) | {f"{name}.{ANSWER_KL}": answer_kl}
        if not own.samples.tasks:
            names = metrics.task_metric_names(self._entry.name, self._entry.metrics or [])
            cell.metrics |= own.missing([*names, f"{self._entry.name}.{ANSWER_KL}"])
        if (section := self.job.suite.tasks) is None or self.job.cell.model.random:
            return
        settings = section.model_dump(include={"limit", "fewshot"}, exclude_none=True)
        settings |= {"chat_template_kwargs": section.template_arguments} if section.template_arguments else {}
        protocol = cell.protocol.setdefault("tasks", {"names": [], **settings, "items": {}})
        protocol["names"].append(self._entry.name)
        if own.protocol:
            protocol |= {"chat_template": True} if own.protocol["chat_template"] else {}
            protocol.setdefault("bos", own.protocol["bos"])
            protocol["items"] |= own.protocol["items"]
