"""Pareto fronts, and what the intervals say about the differences that decide them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cmp_to_key
from typing import Any, Literal

from qbench.report import text
from qbench.report.content.tasks import Task, find_tasks
from qbench.stats.choices import ANSWER_KL, is_answer_kl
from qbench.stats.intervals import transform
from qbench.stats.pairs import difference, shared_kl_gap
from qbench.stats.table import SPECS, is_speedup
from qbench.store.results import BASELINE, Cell, Metric

Kind = Literal["size", "weights", "kl", "server", "task", "speed"]


class Verdict(Enum):
    CLEAR = "clear"
    NOISE = "within noise"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Measure:
    """A metric that schemes are ranked by."""

    key: str
    name: str
    show: Callable[[float], str]
    kind: Kind
    higher_is_better: bool = False
    task: str | None = None
    runtime: str | None = None  # where set, the measure is of that runtime's cells alone
    show_change: Callable[[float], str] = text.change
    fallback: str | None = None  # the metric that stands in for a cell that lacks this one

    @property
    def decodes(self) -> bool:
        return self.key.startswith("decode_")

    @property
    def is_divergence(self) -> bool:
        """Whether it is a KL from the baseline, whose own is 0."""
        return self.key == "kl" or is_answer_kl(self.key)

    def covers(self, cell: Cell) -> bool:
        return self.runtime in (None, cell.runtime)

    def key_in(self, cell: Cell) -> str:
        return self.fallback if self.fallback and cell.value(self.key) is None else self.key

    def cost(self, cell: Cell) -> float:
        """The figure, signed so that lower is better."""
        value = cell.value(self.key_in(cell))
        assert value is not None
        return -value if self.higher_is_better else value

    def gap(self, cell: Cell, other: Cell) -> float:
        """cell's cost less other's. Where `precision` stopped one sooner, it is on the windows that both scored."""
        shared = shared_kl_gap(cell, other) if self.key == "kl" else None
        return self.cost(cell) - self.cost(other) if shared is None else shared

    @property
    def order(self) -> Callable[[Cell], Any]:
        """A key that sorts cells by `gap`, the best first."""
        return cmp_to_key(self.gap)  # type: ignore[arg-type]  # any sign will do, not only an int's

    def of(self, cell: Cell) -> str:
        """The figure as text."""
        return self.show(-self.cost(cell) if self.higher_is_better else self.cost(cell))

    def conditions(self, cell: Cell) -> str | None:
        """The fingerprint of the data, or the machine and loop, behind the figure, where it has one."""
        samples = cell.samples
        if self.kind == "kl" and samples.fidelity:
            return samples.fidelity.fingerprint
        if self.task in samples.tasks:
            return samples.tasks[self.task].fingerprint
        if self.kind == "speed" and samples.speed:
            return f"{samples.speed[0].machine} {samples.speed[0].loop}"
        return None

    def change(self, cell: Cell) -> Metric:
        """The cell less the baseline, from the stored figures that are already paired with it."""
        if is_speedup(self.key):
            return transform(cell.metrics[self.key], lambda speedup: speedup - 1)
        return cell.metrics.get(
            self.key if self.kind == "kl" or self.is_divergence else f"{self.key}.delta", Metric(value=None)
        )

    def verdict(self, cell: Cell, other: Cell) -> Verdict:
        if self.kind in ("size", "weights"):
            return Verdict.CLEAR
        if BASELINE in (cell.scheme, other.scheme):
            if self.is_divergence and self.cost(cell) != self.cost(other):
                return Verdict.CLEAR  # the baseline's is 0 by definition, and no sample of another's is negative
            return verdict_on(self.change(other if cell.scheme == BASELINE else cell))
        return verdict_on(difference(cell, other, self.key))


def built_in(key: str, kind: Kind, name: str | None = None, *, with_unit: bool = False) -> Measure:
    """The measure of a built-in metric. Its `name` is by default its column's heading."""
    spec = SPECS[key]
    show, unit = text.number_format(spec.number_format), f" {spec.unit}" if with_unit and spec.unit else ""
    return Measure(key, name or spec.heading, lambda value: show(value) + unit, kind, spec.better == "higher")


SIZE, KL, WEIGHT_ERROR = built_in("weight_bytes", "size"), built_in("kl", "kl"), built_in("weight_mse", "weights")
FILE_SIZE = replace(built_in("file_bytes", "size", "file size"), fallback=SIZE.key)
# The speed-up is preferred: it was timed beside the baseline, so the machine's drift between cells cancels.
SPEED_KEYS = ("decode_speedup", "decode_tps", "forward_speedup", "items_per_second")
_SPEEDS = [built_in(key, "speed", "decode speed" if "decode" in key else "speed", with_unit=True) for key in SPEED_KEYS]


def verdict_on(change: Metric) -> Verdict:
    if change.value is None or change.low is None or change.high is None:
        return Verdict.UNKNOWN
    return Verdict.NOISE if change.low <= 0 <= change.high else Verdict.CLEAR


def task_measure(task: Task, score: str) -> Measure:
    key, name, (show, show_change) = f"{task.name}.{score}", f"{task.name} {task.heading(score)}", task.formats(score)
    return Measure(key, name, show, "task", task.higher_is_better(score), task.name, show_change=show_change)


def quality_measure(cells: list[Cell]) -> Measure | None:
    """The best measure of quality that the cells have. A plug-in's metric may be of anything, so it is never that."""
    cells = [cell for cell in cells if not cell.random_weights]
    tasks = [task for task in find_tasks(cells) if not task.declared]
    answers = [task_measure(task, ANSWER_KL) for task in tasks if ANSWER_KL in task.scores]
    scores = [task_measure(task, task.headline) for task in tasks if task.headline]
    return _first_measured([KL, *answers, *scores, WEIGHT_ERROR], cells)


def speed_measures(cells: list[Cell]) -> list[Measure]:
    """One for each runtime, since each has a float model of its own."""
    measures, named = [], any(cell.other_runtime for cell in cells)
    for runtime in dict.fromkeys(cell.runtime for cell in sorted(cells, key=lambda cell: bool(cell.other_runtime))):
        if measure := _first_measured(_SPEEDS, [cell for cell in cells if cell.runtime == runtime]):
            name = f"{measure.name} in {runtime}" if named else measure.name
            measures.append(replace(measure, name=name, runtime=runtime))
    return measures


def _first_measured(measures: list[Measure], cells: list[Cell]) -> Measure | None:
    quantized = [cell for cell in cells if cell.scheme != BASELINE]
    for group in ([cell for cell in quantized if cell.sound], quantized):
        for measure in measures:
            if any(cell.value(measure.key) is not None for cell in group):
                return measure
    return None


def comparable(cells: list[Cell], *measures: Measure) -> list[Cell]:
    """The cells that have every measure, taken under the same conditions as the first that has it."""
    for measure in measures:
        cells = [cell for cell in cells if measure.covers(cell) and cell.value(measure.key_in(cell)) is not None]
        first = next(filter(None, map(measure.conditions, cells)), None)
        cells = [cell for cell in cells if measure.conditions(cell) in (first, None)]
    return cells


@dataclass(frozen=True)
class Front:
    """Quality against one other measure, by point estimates. Only cells with sound figures are ranked."""

    quality: Measure
    against: Measure
    cells: list[Cell]  # all of the model's
    measured: list[Cell]  # sound or not
    members: list[Cell]  # the best by `against` first
    beaten: list[tuple[Cell, Cell]]  # each other sound cell, with the member that beats it most surely

    @property
    def title(self) -> str:
        return f"{self.quality.name} against {self.against.name}"


def find_front(cells: list[Cell], quality: Measure, against: Measure) -> Front:
    measured = comparable(cells, quality, against)
    ranked = sorted((cell for cell in measured if cell.sound), key=against.cost)

    def beats(cell: Cell, other: Cell) -> bool:
        gaps = [measure.gap(cell, other) for measure in (quality, against)]
        return max(gaps) <= 0 and min(gaps) < 0

    def doubt(winner: Cell, loser: Cell) -> tuple[int, float]:
        return sum(m.verdict(winner, loser) is not Verdict.CLEAR for m in (quality, against)), quality.cost(winner)

    # Gaps that are taken on different windows can go round in a circle, so only a member keeps a cell out.
    members: list[Cell] = []
    for cell in sorted(ranked, key=lambda cell: (against.cost(cell), quality.order(cell))):
        members += [] if any(beats(member, cell) for member in members) else [cell]
    beaten = []
    for cell in ranked:
        if winners := [(doubt(member, cell), member) for member in members if beats(member, cell)]:
            beaten.append((cell, min(winners, key=lambda winner: winner[0])[1]))
    return Front(quality, against, cells, measured, members, beaten)


def find_fronts(cells: list[Cell], size: Measure = SIZE) -> list[Front]:
    """Quality against size, and against decode speed, as far as they were measured."""
    quality = quality_measure(cells)
    if quality is None:
        return []
    fronts = [find_front(cells, quality, against) for against in (size, *speed_measures(cells))]
    return [front for front in fronts if front.measured]
