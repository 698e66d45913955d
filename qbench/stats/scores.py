"""Task scores: their intervals, and paired differences between two scorings of the same items."""

import numpy as np
from numpy.typing import NDArray

from qbench.stats import intervals
from qbench.store.results import Metric
from qbench.store.samples import TaskSamples, TaskScore

NOT_A_MEAN = "no interval: the metric is not a mean over items"
_NOT_FINITE = "the score is not finite"


def estimate(score: TaskScore) -> Metric:
    if score.value is None:
        return Metric(value=None, reason=_NOT_FINITE)
    if score.link is None:
        return Metric(value=score.value, reason=NOT_A_MEAN)
    if score.is_binary:
        return intervals.share(sum(score.items), len(score.items))
    if score.link == "identity" and np.isin(per_weight(score).round(9), (0, 1)).all():
        # A group whose tasks count equally. Student's interval would have no width when every answer is right.
        count = intervals.effective_count(len(score.items), score.weights)
        return intervals.share(min(score.value, 1.0) * count, count)
    mean = intervals.mean(per_weight(score), score.weights)
    return intervals.transform(mean, np.exp) if score.link == "exp" else mean


def delta(score: TaskScore, other: TaskScore) -> Metric:
    """score - other, item by item."""
    if score.value is None or other.value is None:
        return Metric(value=None, reason=_NOT_FINITE)
    if score.link is None or score.link != other.link or len(score.items) != len(other.items):
        return Metric(value=score.value - other.value, reason=NOT_A_MEAN)
    changes = per_weight(score) - per_weight(other)
    if score.is_binary and other.is_binary:
        return intervals.share_difference(int((changes > 0).sum()), int((changes < 0).sum()), len(changes))
    if score.link == "identity":
        span = float(np.ptp([per_weight(score), per_weight(other)])) or 1.0
        return intervals.mean_change(changes, span, score.weights)
    level = other.value
    scaled = intervals.transform(_ratio(score, other), lambda ratio: level * (ratio - 1))
    # That takes the other's perplexity as exact, which a difference cannot.
    return intervals.envelope(scaled, intervals.mean(score.value - level + residuals(score) - residuals(other)))


def _ratio(score: TaskScore, other: TaskScore) -> Metric:
    """Of two perplexities."""
    return intervals.transform(intervals.mean(per_weight(score) - per_weight(other), score.weights), np.exp)


def residuals(score: TaskScore) -> NDArray[np.float64]:
    """To first order, the score's sampling error is the mean of these."""
    found = intervals.linearize(per_weight(score), score.weights)[1]
    return found * (score.value or 0.0) if score.link == "exp" else found


def recovery(score: TaskScore, baseline: TaskScore) -> Metric:
    """The share of the baseline's score that is kept: 1 is no loss, also for a metric where lower is better."""
    if score.value is None or baseline.value is None:
        return Metric(value=None, reason=_NOT_FINITE)
    level = baseline.value
    if level <= 0:
        return Metric(value=None, reason="the baseline's score is not positive, so no share of it exists")
    if score.link == baseline.link == "exp":
        ratio = _ratio(score, baseline)
    else:
        ratio = intervals.transform(delta(score, baseline), lambda change: max(1 + change / level, 0.0))
    if baseline.higher_is_better is False:
        return intervals.transform(ratio, lambda value: 1 / value if value > 0 else np.inf)
    return ratio


def headline(task: TaskSamples) -> str | None:
    """The metric that says whether an item is right: `acc` where the task has it, else its first 0-or-1 metric."""
    binary = [name for name, score in task.scores.items() if score.is_binary]
    return "acc" if "acc" in binary else next(iter(binary), None)


def flips(score: TaskScore, baseline: TaskScore) -> Metric:
    changed = sum(one != other for one, other in zip(score.items, baseline.items, strict=True))
    return intervals.share(changed, len(score.items))


def per_weight(score: TaskScore) -> NDArray[np.float64]:
    items = np.asarray(score.items, dtype=float)
    return items if score.weights is None else items / np.asarray(score.weights, dtype=float)
