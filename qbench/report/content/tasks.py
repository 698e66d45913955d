"""Groups the stored metrics by the task, or the plug-in measurement, that gave them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from qbench.report import text
from qbench.stats.choices import ANSWER_KL
from qbench.stats.parts import part_of
from qbench.store.results import Cell
from qbench.store.samples import Declaration

_DERIVED = (".delta", ".recovery")
_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "brier", "loss", ANSWER_KL)


@dataclass(frozen=True)
class Task:
    name: str
    keys: list[str] = field(default_factory=list)  # every stored metric of the task
    scores: list[str] = field(default_factory=list)  # those that some cell has a value for, without the task's name
    declared: dict[str, Declaration] = field(default_factory=dict)  # by score, for a plug-in measurement
    directions: dict[str, bool] = field(default_factory=dict)  # by score, whether higher is better

    @property
    def headline(self) -> str | None:
        """The score that stands for the task where there is room for only one."""
        return "acc" if "acc" in self.scores else next((one for one in self.scores if one != ANSWER_KL), None)

    @property
    def headline_first(self) -> list[str]:
        """The task's own scores. `answer_kl` is none: it is already a comparison with the baseline."""
        return sorted((one for one in self.scores if one != ANSWER_KL), key=lambda score: score != self.headline)

    def heading(self, score: str) -> str:
        return (score in self.declared and self.declared[score].heading) or score

    def formats(self, score: str) -> tuple[Callable[[float], str], Callable[[float], str]]:
        """How to write the score, and a change in it."""
        if score not in self.declared:
            return text.significant if score == ANSWER_KL else text.score, text.change
        show = text.number_format(self.declared[score].number_format)
        return show, lambda change: f"{'+' if change > 0 else '-'}{show(abs(change))}" if change else "0"

    def higher_is_better(self, score: str) -> bool:
        """As it was declared. Where no samples were stored, the score's name decides."""
        return self.directions.get(score, score != "ter" and not any(word in score for word in _LOWER_IS_BETTER))

    def skip_reason(self, cell: Cell) -> str | None:
        stored = [cell.metrics[key] for key in self.keys if key in cell.metrics]
        if not stored or any(metric.value is not None for metric in stored):
            return None
        return next((metric.reason for metric in stored if metric.reason), "no reason was stored")


def find_tasks(cells: list[Cell]) -> list[Task]:
    keys = list(dict.fromkeys(key for cell in cells for key in cell.metrics if "." in key and part_of(key) is None))
    measured = {key for cell in cells for key, metric in cell.metrics.items() if metric.value is not None}
    # A task's name can hold dots, so the longest known name that a key starts with is its task.
    known = {key.removesuffix(".flips") for key in keys if key.endswith(".flips")}
    names = sorted(known.union(*(cell.samples.tasks for cell in cells)), key=len, reverse=True)
    tasks: dict[str, Task] = {}
    for key in keys:
        name = next((name for name in names if key.startswith(f"{name}.")), key.partition(".")[0])
        task, score = tasks.setdefault(name, Task(name)), key.removeprefix(f"{name}.")
        task.keys.append(key)
        if key in measured and score != "flips" and not score.endswith(_DERIVED):
            task.scores.append(score)
        sampled = (cell.samples.tasks[name].scores for cell in cells if name in cell.samples.tasks)
        if stored := next((scores[score] for scores in sampled if score in scores), None):
            task.declared.update({score: stored.declared} if stored.declared else {})
            task.directions.update({} if stored.higher_is_better is None else {score: stored.higher_is_better})
    return list(tasks.values())
