"""Axes for the plots: from values to pixels, with round ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_TICKS = 7


@dataclass(frozen=True)
class Axis:
    low: float  # on a log axis, the base-10 logarithm of the lowest value
    high: float
    start: float  # the pixel of `low`
    end: float
    log: bool = False

    def pixel(self, value: float) -> float:
        position = math.log10(value) if self.log else value
        return self.start + (position - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self) -> list[float]:
        if not self.log:
            return _round_steps(self.low, self.high)
        decades = range(math.floor(self.low), math.floor(self.high) + 1)
        for multiples in ((1, 2, 5), (1, 3), (1,)):
            candidates = (float(f"{multiple}e{decade}") for decade in decades for multiple in multiples)
            ticks = [tick for tick in candidates if tick > 0 and self.low <= math.log10(tick) <= self.high]
            if len(ticks) <= _MOST_TICKS:
                break
        if len(ticks) < 3 and self.high - self.low < 1.5:
            return _round_steps(10**self.low, 10**self.high)
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]


def linear_axis(values: Sequence[float], start: float, end: float, *, from_zero: bool = False) -> Axis:
    low, high = min(0, *values) if from_zero else min(values), max(values)
    margin = 0.08 * (high - low) if high - low > 1e-4 * abs(high) else 0.1 * abs(high)
    margin = margin if margin > 1e-12 else 1.0
    return Axis(low if from_zero else low - margin, high + margin, start, end)


def log_axis(values: Sequence[float], start: float, end: float) -> Axis:
    """For positive values. It spans at least a factor of two, so that a small gap is not drawn as a wide one."""
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max(0.1 * (high - low), 0.15)
    return Axis(low - margin, high + margin, start, end, log=True)


def _round_steps(low: float, high: float) -> list[float]:
    decade = 10.0 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) < _MOST_TICKS)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
