"""The rule by which a scheme is chosen: the suite's gates, and a default limit where they set none on quality."""

from dataclasses import dataclass

from qbench.gates.judge import judge_cell
from qbench.gates.targets import subject_of
from qbench.report import text
from qbench.report.content.fronts import FILE_SIZE, SIZE, Measure
from qbench.report.content.tasks import find_tasks
from qbench.store.results import BASELINE, Cell, GateOutcome
from qbench.store.suite_schema import Gate

DEFAULT_KL = 0.03
DEFAULT_COSINE = 0.99  # between an embedder's vectors and the float model's
DEFAULT_RECOVERY = 0.98  # of each task's score, where there is no KL


@dataclass(frozen=True)
class Rule:
    demand: str  # completes "no scheme ..."
    chosen: str  # the sentence that says why the pick is the pick
    outcomes: dict[str, list[GateOutcome]]  # of every limit, by the id of each cell that the rule covers
    limited: str = "quality"  # what a gate must limit for the rule to cover a cell
    default: str = ""  # the default limit in words, where it applies

    @property
    def prefers_quality(self) -> bool:
        """Whether the best cell is chosen, and not the smallest."""
        return self.limited == "size"

    def covers(self, cell: Cell) -> bool:
        return cell.id in self.outcomes

    def admits(self, cell: Cell) -> bool:
        return self.covers(cell) and not self._unmet(cell)

    def doubts(self, cell: Cell) -> list[GateOutcome]:
        """The inconclusive limits, where nothing else keeps the cell out."""
        unmet = self._unmet(cell)
        return unmet if all(gate.status == "inconclusive" for gate in unmet) else []

    def objection(self, cell: Cell) -> str:
        """Why the cell is not admitted, as a clause after its name."""
        if not self.covers(cell):
            return "which fails a gate" if cell.status == "failed" else "which is not eligible"
        if self.doubts(cell):
            return "which is undecided"
        return "which fails a gate" if cell.status == "failed" else f"which is not {self.default}"

    def _unmet(self, cell: Cell) -> list[GateOutcome]:
        return [
            gate
            for gate in self.outcomes.get(cell.id, ())
            if gate.status == "failed" or (gate.status == "inconclusive" and not gate.warn_only)
        ]


def find_rule(cells: list[Cell], ranked: list[Cell], quality: Measure | None) -> Rule | None:
    """The rule for one model's `cells`, of which `ranked` can be chosen. None if nothing can limit their quality."""
    gates = "passes the suite's gates"
    # A cell that no gate limits passes them all, and that says nothing for it.
    if any(_has_fixed_limit(cell, "quality") for cell in cells):
        return Rule(gates, f"It is the smallest that {gates}.", _outcomes(ranked, "quality"))
    if quality is None or quality.kind == "weights":
        return None
    if any(_has_fixed_limit(cell, "size") for cell in cells):
        chosen = f"It is the best by {quality.name} that {gates}, which limit size and not quality."
        if (limit := _only_size_limit(ranked)) is not None:
            chosen = f"It is the best by {quality.name} within {text.size(limit)}. Nothing limits its quality."
        return Rule(gates, chosen, _outcomes(ranked, "size"), "size")
    limits, words = _default_limits(ranked, quality)
    if not limits:
        return None
    baseline = next((cell for cell in cells if cell.scheme == BASELINE), None)
    outcomes = {cell.id: [*cell.gates, *judge_cell(cell, baseline, limits, None, None).gates] for cell in ranked}
    also = f" and {gates}" if any(gate.status != "skipped" for cell in ranked for gate in cell.gates) else ""
    demand = f"is {words} (the default limit){also}"
    chosen = f"It is the smallest that {demand}." if also else f"It is the smallest {words}, the default limit."
    return Rule(demand, chosen, outcomes, default=words)


def _has_fixed_limit(cell: Cell, subject: str) -> bool:
    fixed = (gate for gate in cell.gates if gate.kind != "max_regression")
    return cell.scheme != BASELINE and any(subject_of(gate.metric) == subject for gate in fixed)


def _only_size_limit(cells: list[Cell]) -> float | None:
    """The most bytes, where the same limit on them is all that the gates hold, as with `compare --max-size`."""
    gates = [gate for cell in cells for gate in cell.gates]
    is_plain = all(gate.kind == "max" and gate.metric in (SIZE.key, FILE_SIZE.key) for gate in gates)
    return gates[0].limit if is_plain and len({gate.limit for gate in gates}) == 1 else None


def _outcomes(cells: list[Cell], subject: str) -> dict[str, list[GateOutcome]]:
    return {cell.id: cell.gates for cell in cells if _has_fixed_limit(cell, subject)}


def _default_limits(cells: list[Cell], quality: Measure) -> tuple[list[Gate], str]:
    if quality.kind == "kl":
        return [Gate(metric="kl", max=DEFAULT_KL)], f"within KL {DEFAULT_KL}"
    if quality.key.endswith(".cosine"):
        return [Gate(metric=quality.key, min=DEFAULT_COSINE)], f"at cosine {DEFAULT_COSINE} or more"
    tasks = [task for task in find_tasks(cells) if task.headline and not task.declared]
    kept = [key for task in tasks if (key := f"{task.name}.{task.headline}.recovery") in task.keys]
    words = f"within {1 - DEFAULT_RECOVERY:.0%} of the baseline on each task"
    return [Gate(metric=key, min=DEFAULT_RECOVERY) for key in kept], words
