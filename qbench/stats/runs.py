"""The change in a metric between two runs of one cell."""

import numpy as np
from numpy.typing import NDArray

from qbench.stats import intervals
from qbench.stats.intervals import transform
from qbench.stats.series import Series
from qbench.store.results import Metric


def change(value: float, now: Series, earlier_value: float, earlier: Series, *, relative: bool) -> Metric:
    """value - earlier_value, with an interval from the two series, which must have the same basis.

    With `relative`, the interval is for the change as a share of `earlier_value`, times that value.
    """
    step = value - earlier_value
    if not now.unit or not earlier.unit:
        return intervals.exact(step)
    identical = np.array_equal(now.residuals, earlier.residuals) and now.outcomes == earlier.outcomes
    if identical and (step == 0 or now.residuals.any()):
        return Metric(value=step, low=step, high=step)
    if now.unit == "rounds":
        # Rounds of different runs have no partners, and their noise is multiplicative.
        log_ratio = intervals.unpaired_difference(
            np.log(value) + now.residuals / value,
            np.log(earlier_value) + earlier.residuals / earlier_value,
            confidence=now.confidence,
        )
        return transform(log_ratio, lambda log: earlier_value * np.expm1(log))
    if len(now.residuals) != len(earlier.residuals):
        return Metric(value=None, reason="the two runs have different numbers of samples")
    if (count := intervals.effective_count(len(now.residuals), now.weights)) < intervals.MIN_UNITS:
        return intervals.too_few(step, count)
    if now.outcomes is not None and earlier.outcomes is not None:
        return _change_in_outcomes(step, now, earlier)
    changes = step + now.residuals - earlier.residuals
    scales = now.form == "divergence" or (relative and now.form == "exp")
    if scales and value > 0 and earlier_value > 0:
        # A hard window raises both by about the same factor, so their ratio is far steadier than their difference.
        ratio_of = (
            intervals.classifier_kl_ratio
            if now.unit == "items" and now.form == "divergence"
            else intervals.ratio_of_means
        )
        ratio = ratio_of(value + now.residuals, earlier_value + earlier.residuals)
        scaled = transform(ratio, lambda factor: earlier_value * (factor - 1))
        return scaled if relative else intervals.envelope(scaled, _skewed_mean(changes))
    if now.unit == "items":
        return intervals.mean_change(changes, float(np.ptp([now.residuals, earlier.residuals])) or 1.0)
    return intervals.mean(changes)


def _skewed_mean(changes: NDArray[np.float64]) -> Metric:
    """Changes in KL that all go one way are as skewed as KL itself."""
    sign = np.sign(changes.mean())
    if not (sign * changes > 0).all():
        return intervals.mean(changes)
    return transform(intervals.positive_mean(sign * changes), lambda size: sign * size)


def _change_in_outcomes(step: float, now: Series, earlier: Series) -> Metric:
    moves = np.subtract(now.outcomes or [], earlier.outcomes or [])
    flips = intervals.share_difference(int((moves > 0).sum()), int((moves < 0).sum()), len(moves))
    scored = transform(flips, lambda share: step + (share - float(moves.mean())) * now.step)
    if now.anchor == earlier.anchor:
        return scored
    # The float model's own answers changed too, which adds its flips to the uncertainty.
    return intervals.envelope(scored, intervals.mean(step + now.residuals - earlier.residuals))
