"""The figures in a verdict, and how many samples would decide an inconclusive one."""

import math

import numpy as np

from qbench.stats import intervals
from qbench.stats.series import Series
from qbench.store.results import GateOutcome, Metric

_POWER = 0.84  # standard errors beyond the interval's own, for four chances in five that it then clears the limit
_FLIPLESS_WIDTH = 3.84  # with no flips in n items, an interval still reaches about this over n
_REMEDIES = {
    "windows": "raise fidelity.tokens",
    "items": "raise tasks.limit",
    "rounds": "raise speed.rounds or speed.max_seconds, or use a quieter machine",
}


def add_advice(
    outcome: GateOutcome, own: Series, tolerance: float, earlier: Series | None = None, scale: float = 1.0
) -> None:
    """`tolerance` is how far the limit is from "no change", and `scale` what the outcome's figures were divided by."""
    assert outcome.observed.value is not None
    count, gap = len(own.residuals), abs(outcome.observed.value - outcome.limit)
    outcome.message += " This is inconclusive"
    if not own.unit:
        outcome.message += ": more samples would decide it."
        return
    variance = _variance(own, earlier) / scale**2
    # No count decides a value that sits on its limit, so the count is then the one that resolves the tolerance.
    on_limit = gap <= 1e-9 + 0.02 * math.sqrt(variance / count)
    gap = (tolerance or math.sqrt(variance / count) or 1.0) if on_limit else gap
    needed = (intervals.normal_quantile(own.confidence) + _POWER) ** 2 * variance / gap**2
    if own.outcomes is not None:
        needed = max(needed, _FLIPLESS_WIDTH * own.step / scale / gap)
    outcome.needed = math.ceil(float(f"{max(needed, 1.5 * count, intervals.MIN_UNITS):.2g}"))
    effect = f"would resolve a difference of {number(gap, outcome.relative)}" if on_limit else "would decide it"
    remedy = f"raise {own.setting}" if own.setting else _REMEDIES[own.unit]
    remedy += "" if earlier is None else ", in both runs"
    outcome.message += f" on {count:,} {own.unit}; about {outcome.needed:,} {own.unit} {effect} ({remedy})."


def _variance(own: Series, earlier: Series | None) -> float:
    samples = [one.residuals for one in (own, earlier) if one is not None]
    if earlier is not None and own.unit != "rounds" and len(own.residuals) == len(earlier.residuals):
        samples = [own.residuals - earlier.residuals]
    return sum(float(np.var(one, ddof=1)) for one in samples if len(one) > 1)


def number(value: float, relative: bool = False, *, unlike: float | None = None) -> str:
    """With `unlike`, it has the digits that tell it from that: "6.5 is above the limit of 6.5" explains nothing."""
    more = 0
    while unlike is not None and more < 9 and _rounded(value, relative, more) == _rounded(unlike, relative, more):
        more += 1
    return _rounded(value, relative, more % 9)


def _rounded(value: float, relative: bool, more: int) -> str:
    if relative:
        return f"{100 * value:.{3 + more}g}%" if abs(value) < 10 else f"{100 * value:,.{more}f}%"
    return f"{value:,.{more}f}" if abs(value) >= 10_000 else f"{value:.{4 + more}g}"


def figure(metric: Metric, relative: bool = False, *, limit: float | None = None) -> str:
    assert metric.value is not None
    value = number(metric.value, relative, unlike=limit)
    if metric.low is None or metric.high is None:
        return value + (f" ({metric.reason})" if metric.reason else "")
    low, high = (number(end, relative, unlike=limit) for end in (metric.low, metric.high))
    return f"{value} (95% interval {low} to {high})"


def why(metric: Metric) -> str:
    return (metric.reason or "no reason is stored").rstrip(".") + "."
