"""Figures as a gate's message gives them."""

from qbench.store.results import Metric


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
