"""Ranks within one group of comparable cells.

Ties are not transitive, so ranks are tiers. Going down from the best estimate, a cell joins the current tier unless it
is clearly worse than the tier's first cell, or than the one whose interval ends soonest. The second keeps a vague
leader from tying everything below it. In a group small enough to afford it, the cell is held against the whole tier.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from qbench.report.content.fronts import Measure
from qbench.stats import intervals
from qbench.stats.pairs import difference
from qbench.stats.scores import NOT_A_MEAN
from qbench.stats.table import is_speedup
from qbench.store.results import BASELINE, Cell, Metric

_SMALL_GROUP = 32
_share_difference = lru_cache(maxsize=1 << 16)(intervals.share_difference)


def is_exact(cell: Cell, measure: Measure) -> bool:
    """Whether the figure has no sampling error. That includes the float model's comparisons with itself."""
    if measure.kind in ("size", "weights"):
        return True
    level = 0 if measure.key == "kl" else 1 if is_speedup(measure.key) else None
    return cell.scheme == BASELINE and level is not None and cell.value(measure.key) == level


def too_uncertain(cell: Cell, measure: Measure) -> str | None:
    """Why a figure takes no rank: it would have an interval, but has too few samples for one."""
    metric = cell.metrics[measure.key]
    lacking = metric.low is None and metric.reason != NOT_A_MEAN and not is_exact(cell, measure)
    return metric.reason if lacking else None


class _Score:
    """A cell's figure and stored interval, signed so that lower is better."""

    def __init__(self, cell: Cell, measure: Measure) -> None:
        self.cell, self.measure, self.cost = cell, measure, measure.cost(cell)
        low, high = cell.metrics[measure.key].low, cell.metrics[measure.key].high
        if is_exact(cell, measure) or low is None or high is None or low > high:
            self.best, self.worst = self.cost, self.cost
        else:
            self.best, self.worst = (-high, -low) if measure.higher_is_better else (low, high)

    @cached_property
    def answers(self) -> tuple[int, int] | None:
        """A right-or-wrong score as one bit for each item, and the number of items."""
        task = self.cell.samples.tasks.get(self.measure.task or "")
        score = task.scores.get(self.measure.key.removeprefix(f"{self.measure.task}.")) if task else None
        if score is None or not score.items or not score.is_binary:
            return None
        return int.from_bytes(np.packbits(np.array(score.items) > 0).tobytes()), len(score.items)


def rank(cells: Sequence[Cell], measure: Measure) -> list[tuple[int, int]]:
    """(index into `cells`, rank), best first. Ranks count the rows above, as in 1, 1, 3."""
    scores = [_Score(cell, measure) for cell in cells]
    order = sorted(range(len(cells)), key=lambda index: scores[index].cost)
    ranks, current = [], 1
    surest, tier = scores[order[0]], [scores[order[0]]]
    for position, index in enumerate(order, 1):
        score = scores[index]
        above = dict.fromkeys(tier if len(cells) <= _SMALL_GROUP else (tier[0], surest))
        if any(_clearly_worse(score, one) for one in above):
            surest, tier, current = score, [], position
        elif score.worst < surest.worst:
            surest = score
        tier.append(score)
        ranks.append((index, current))
    return ranks


def _clearly_worse(score: _Score, other: _Score) -> bool:
    if score.cost == other.cost:
        return False
    change = _on_samples(score, other)
    if change is None or change.low is None or change.high is None:
        return score.best > other.worst
    return change.high < 0 if score.measure.higher_is_better else change.low > 0


def _on_samples(score: _Score, other: _Score) -> Metric | None:
    """score - other; None where the two have no samples to compare."""
    measure = score.measure
    if measure.kind in ("size", "weights"):
        return None
    if measure.task is not None and score.answers and other.answers and score.answers[1] == other.answers[1]:
        # What `difference` would give. The interval depends only on three counts, which repeat.
        (own, count), (others, _) = score.answers, other.answers
        return _share_difference((own & ~others).bit_count(), (others & ~own).bit_count(), count)
    try:
        change = difference(score.cell, other.cell, measure.key)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None  # the samples do not line up, whatever their fingerprint says
    return None if change.value is None else change
