"""Range estimators: from a stream of values to the range that a static quantizer should cover.

They work on numpy, in memory that does not grow with the stream, and import no torch.
"""

import functools
import reprlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from qbench_quantizers.activations.formats import ActivationFormat, activation_format
from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.common.options import family_of
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.ranges.histogram import Histogram, Values, quantile
from qbench_quantizers.ranges.searches import least_divergence, least_error

MINMAX = "minmax"

# One histogram has the most bins. A quantizer with many groups shares _ALL_BINS out, down to the least.
_MOST_BINS, _LEAST_BINS, _ALL_BINS = 1 << 16, 1 << 9, 1 << 17


class Estimator(Protocol):
    """Observes the values that reach one static quantizer, and chooses its range."""

    def observe(self, values: Values) -> None:
        """Takes one batch: finite float32 [groups, n], with a row for each scale and no padding."""

    def range(self, format: ActivationFormat) -> tuple[Any, Any]:
        """The low and the high ends: each [groups], or one number for all."""


class MinMax:
    """The least and the greatest of all values."""

    def __init__(self) -> None:
        self.ends: tuple[Values, Values] | None = None

    def observe(self, values: Values) -> None:
        low, high = values.min(1).astype(np.float64), values.max(1).astype(np.float64)
        self.ends = (low, high) if self.ends is None else self._merged(*self.ends, low, high)

    def _merged(self, old_low: Values, old_high: Values, low: Values, high: Values) -> tuple[Values, Values]:
        return np.minimum(old_low, low), np.maximum(old_high, high)

    def range(self, format: ActivationFormat) -> tuple[Values, Values]:
        assert self.ends is not None
        return self.ends


class Smoothed(MinMax):
    """A moving average of each batch's least and greatest values, which keeps `momentum` of the old ones."""

    def __init__(self, momentum: float = 0.9) -> None:
        if not 0 <= momentum < 1:
            raise QbenchError(f"smoothed: momentum is {momentum}. Give a number from 0 up to, but not including, 1.")
        super().__init__()
        self.momentum = momentum

    def _merged(self, old_low: Values, old_high: Values, low: Values, high: Values) -> tuple[Values, Values]:
        return low + self.momentum * (old_low - low), high + self.momentum * (old_high - high)


class _Counting:
    def __init__(self) -> None:
        self.histogram: Histogram | None = None

    def observe(self, values: Values) -> None:
        if self.histogram is None:
            bins = _ALL_BINS >> (len(values) - 1).bit_length()
            self.histogram = Histogram(len(values), min(max(bins, _LEAST_BINS), _MOST_BINS))
        self.histogram.add(values)

    def range(self, format: ActivationFormat) -> tuple[Values, Values]:
        assert self.histogram is not None
        ends = np.array([self._ends(self.histogram, group, format) for group in range(len(self.histogram.counts))])
        return ends[:, 0], ends[:, 1]

    def _ends(self, histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
        raise NotImplementedError


class Percentile(_Counting):
    """Holds `percent` of the values. With a zero point, half of the rest is cut from each end."""

    def __init__(self, percent: float = 99.99) -> None:
        if not 1 < percent <= 100:
            raise QbenchError(f"percentile: percent is {percent}. Give a percentage above 1 and up to 100, as in 99.9.")
        super().__init__()
        self.share = percent / 100

    def _ends(self, histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
        if format.symmetric:
            peak = quantile(*histogram.magnitudes(group), self.share)
            return -peak, peak
        counts, edges, tail = histogram.counts[group], histogram.edges(group), (1 - self.share) / 2
        return quantile(counts, edges, tail), quantile(counts, edges, 1 - tail)


class MinimumError(_Counting):
    """Searches for the range whose rounding and clipping have the least mean squared error."""

    def _ends(self, histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
        return least_error(histogram.counts[group], histogram.edges(group), format)


class Entropy(_Counting):
    """Searches for the threshold at which the quantized distribution has the least KL divergence from the real one."""

    def _ends(self, histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
        return least_divergence(histogram, group, format)


_ESTIMATORS = Registry[Estimator](
    "estimator",
    {MINMAX: MinMax, "smoothed": Smoothed, "percentile": Percentile, "mse": MinimumError, "entropy": Entropy},
)


def estimator_name(text: object) -> str:
    """The canonical spelling of a text such as "percentile:percent=99.9"."""
    if not isinstance(text, str):
        raise QbenchError(
            f'expected an estimator\'s name, such as "{MINMAX}", not {described(text)}. '
            "For your own, give `estimate_ranges` the class, since each quantizer needs its own instance."
        )
    _check_maker(functools.partial(_ESTIMATORS.get, text), family_of(text))
    return _ESTIMATORS.parse(text)[0]


def estimator_maker(estimator: object) -> Callable[[], Estimator]:
    """A function that makes a new estimator, from a name or from the user's own class or function."""
    if not callable(estimator):
        return functools.partial(_ESTIMATORS.get, estimator_name(estimator))
    _check_maker(estimator, getattr(estimator, "__name__", "the estimator"))
    return estimator


def estimated_range(estimator: Estimator, format: ActivationFormat | str, groups: int) -> tuple[Values, Values]:
    """An estimator's low and high ends as float32 [groups]. They are checked, as a user's may return anything."""
    found = estimator.range(activation_format(format) if isinstance(format, str) else format)
    try:
        with np.errstate(over="ignore"):
            low, high = (np.broadcast_to(np.asarray(end, np.float32), groups).copy() for end in found)
        if np.isfinite([low, high]).all() and (low <= high).all():
            return low, high
    except (TypeError, ValueError):
        pass
    raise QbenchError(
        f"{type(estimator).__name__}.range returned {reprlib.repr(found)}. Return (low, high): finite, with low <= "
        f"high, and each a number or an array of {groups}."
    )


def _check_maker(make: Callable[[], object], name: str) -> None:
    remedy = "An estimator is made with no arguments, and has observe(values) and range(format)."
    try:
        made = make()
    except TypeError as error:
        raise QbenchError(f"{name} cannot be made: {error}. {remedy}") from None
    if missing := [method for method in ("observe", "range") if not callable(getattr(made, method, None))]:
        raise QbenchError(f"{name} lacks {' and '.join(missing)}. {remedy}")
    if make() is made:
        raise QbenchError(f"{name} returns the same object each time. Return a new one: each quantizer needs its own.")
