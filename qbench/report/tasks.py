"""Which of the stored metrics belong to which task."""

from dataclasses import dataclass

from qbench.store.results import Cell

_DERIVED = (".delta", ".recovery")
_LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "brier", "loss")


@dataclass(frozen=True)
class Task:
    name: str
    keys: list[str]  # every stored metric of the task
    scores: list[str]  # the scores that some cell has a value for, without the task's name

    @property
    def headline(self) -> str | None:
        """The score that stands for the task where there is room for only one."""
        return "acc" if "acc" in self.scores else next(iter(self.scores), None)

    def skip_reason(self, cell: Cell) -> str | None:
        stored = [cell.metrics[key] for key in self.keys if key in cell.metrics]
        if not stored or any(metric.value is not None for metric in stored):
            return None
        return next((metric.reason for metric in stored if metric.reason), "no reason was stored")


def find_tasks(cells: list[Cell]) -> list[Task]:
    keys = list(dict.fromkeys(key for cell in cells for key in cell.metrics if "." in key))
    measured = {key for cell in cells for key, metric in cell.metrics.items() if metric.value is not None}
    # A task's name can hold dots, so the longest known name that a key starts with is its task.
    known = {key.removesuffix(".flips") for key in keys if key.endswith(".flips")}
    names = sorted(known.union(*(cell.samples.tasks for cell in cells)), key=len, reverse=True)
    tasks: dict[str, Task] = {}
    for key in keys:
        name = next((name for name in names if key.startswith(f"{name}.")), key.partition(".")[0])
        task = tasks.setdefault(name, Task(name, [], []))
        task.keys.append(key)
        score = key.removeprefix(f"{name}.")
        if key in measured and score != "flips" and not score.endswith(_DERIVED):
            task.scores.append(score)
    return list(tasks.values())


def higher_is_better(cells: list[Cell], task: str, score: str) -> bool:
    """As lm-eval declared it; where no samples were stored, judged by the score's name."""
    for cell in cells:
        samples = cell.samples.tasks.get(task)
        found = samples.scores.get(score) if samples else None
        if found is not None and found.higher_is_better is not None:
            return found.higher_is_better
    return score != "ter" and not any(word in score for word in _LOWER_IS_BETTER)
