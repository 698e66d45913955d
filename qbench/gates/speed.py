"""Tells the timing loop when the gates on speed have enough rounds."""

from dataclasses import dataclass

from qbench.gates.judge import judge_cell
from qbench.gates.targets import applies
from qbench.stats import metrics
from qbench.stats.table import measurement_of
from qbench.store.results import BASELINE, Cell, Results
from qbench.store.samples import Samples, SpeedSamples
from qbench.store.suite_schema import Document, Gate, Speed

# A later run cannot add rounds to its baseline, so a run that may become one takes this many times `rounds`.
_BASELINE_FACTOR = 4


@dataclass(frozen=True)
class SpeedJudge:
    cell: Cell
    gates: tuple[Gate, ...]
    earlier: Results | None
    speed: Speed

    def __call__(self, speed: list[SpeedSamples]) -> bool:
        figures = metrics.speed_metrics(speed, self.cell.scheme == BASELINE)
        cell = self.cell.model_copy(update={"metrics": figures, "samples": Samples(speed=speed)})
        statuses = {outcome.status for outcome in judge_cell(cell, None, self.gates, self.earlier, None).gates}
        if "skipped" in statuses and len(speed[0].cell.decode) < _BASELINE_FACTOR * self.speed.rounds:
            return False
        return "inconclusive" not in statuses


def enough_rounds(cell: Cell, document: Document, earlier: Results | None) -> SpeedJudge | None:
    """None when no gate waits on this cell's timings."""
    timed = [gate for gate in document.gates if measurement_of(gate.metric) in ("speed", "forward")]
    gates = tuple(gate for gate in timed if applies(gate, cell.model, cell.scheme))
    if not gates or document.speed is None:
        return None
    if earlier is not None:
        twins = [other for other in earlier.cells if other.id == cell.id]
        earlier = earlier.model_copy(update={"cells": twins})
        # The cell has no protocol yet, so it would pass for torch's. The timings' own loop still tells runtimes apart.
        cell = cell.model_copy(update={"protocol": twins[0].protocol if twins else {}})
    return SpeedJudge(cell, gates, earlier, document.speed)
