"""Range estimators: from a stream of values to the range that a static quantizer should cover.

They work on numpy, in memory that does not grow with the stream, and import no torch.
"""

import functools
import reprlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qbench_quantizers.activations.formats import ActivationFormat, activation_format
from qbench_quantizers.common.errors import QbenchError, described
from qbench_quantizers.common.options import family_of
from qbench_quantizers.common.plug_ins import Registry

Values = NDArray[np.floating]

_LEAST_POWER = -140
_CHUNK = 1 << 20
# Shares of the full range to try. An outlier can be a hundred times the best range, so they are spaced by ratio.
_SHARES = np.geomspace(1, 2**-8, 129)
_NEARBY = np.geomspace(2 ** (1 / 16), 2 ** (-1 / 16), 17)
_ROUNDS = 3
# The divergence compares densities, which need bins that are finer than the codes and yet well filled.
_DENSITY_BINS = 2048
MINMAX = "minmax"

# One histogram has the most bins. A quantizer with many groups shares _ALL_BINS out, down to the least.
_MOST_BINS, _LEAST_BINS, _ALL_BINS = 1 << 16, 1 << 9, 1 << 17


class Histogram:
    """For each group, `bins` equal bins from -2^p to 2^p, where 2^p is the least power of two above every magnitude.

    Widening merges whole bins, so the counts are the same however the stream is cut or ordered.
    """

    def __init__(self, groups: int, bins: int) -> None:
        self.counts = np.zeros((groups, bins), np.int64)
        self.powers = np.full(groups, _LEAST_POWER)
        self.low, self.high = np.full(groups, np.inf), np.full(groups, -np.inf)

    def add(self, values: Values) -> None:
        """Counts finite values [groups, n]."""
        groups, bins = self.counts.shape
        self.low, self.high = np.minimum(self.low, values.min(1)), np.maximum(self.high, values.max(1))
        peaks = np.maximum(-self.low, self.high)
        needed = np.where(peaks > 0, np.maximum(np.frexp(peaks)[1], _LEAST_POWER), _LEAST_POWER)
        for group in np.flatnonzero(needed > self.powers):
            merged = (np.arange(bins) - bins // 2 >> min(needed[group] - self.powers[group], 62)) + bins // 2
            self.counts[group] = np.bincount(merged, self.counts[group], bins)
        self.powers = needed
        gains, offsets = np.ldexp(bins / 2, -needed)[:, None], (np.arange(groups) * bins + bins // 2)[:, None]
        step = max(1, _CHUNK // groups)
        for start in range(0, values.shape[1], step):
            places = np.floor(values[:, start : start + step] * gains).astype(np.int64) + offsets
            self.counts += np.bincount(places.ravel(), minlength=self.counts.size).reshape(groups, bins)

    def edges(self, group: int) -> Values:
        """The edges of the bins, drawn in to the least and the greatest value."""
        reach = np.ldexp(1.0, self.powers[group])
        edges: Values = np.linspace(-reach, reach, self.counts.shape[1] + 1).clip(self.low[group], self.high[group])
        return edges

    def magnitudes(self, group: int) -> tuple[NDArray[np.int64], Values]:
        """The counts and edges of the absolute values."""
        negative, positive = np.split(self.counts[group], 2)
        edges = np.linspace(0, np.ldexp(1.0, self.powers[group]), len(positive) + 1)
        return negative[::-1] + positive, edges.clip(max=max(-self.low[group], self.high[group]))


def quantile(counts: NDArray[np.int64], edges: Values, share: float) -> float:
    """The value under which `share` of the counts lie, taking each bin as evenly filled."""
    totals = np.cumsum(counts)
    wanted = share * totals[-1]
    index = int(np.searchsorted(totals, wanted, side="right" if wanted == 0 else "left"))
    within = 1 - (totals[index] - wanted) / counts[index]
    return float(edges[index] + within * (edges[index + 1] - edges[index]))


@functools.cache
def code_values(format: ActivationFormat) -> Values:
    """Every code's number, rising."""
    lowest, highest = format.code_range
    if format.element is None:
        return np.arange(lowest, highest + 1, dtype=np.float64)
    element = format.element
    powers, fractions = np.divmod(np.arange(1 << (element.bits - 1)), 1 << element.mantissa_bits)
    sizes = np.ldexp((powers > 0) + fractions / (1 << element.mantissa_bits), np.maximum(powers, 1) - element.bias)
    return np.unique(np.outer([-1, 1], sizes[sizes <= highest]))


def _levels(low: Values, high: Values, format: ActivationFormat) -> Values:
    """[ranges, codes]: what each code stands for under each range. The ranges hold 0, and are not empty."""
    if format.symmetric:
        return np.outer(np.maximum(-low, high) / format.steps, code_values(format))
    scales = (high - low) / format.steps
    levels: Values = (code_values(format) - np.round(-low / scales)[:, None]) * scales[:, None]
    return levels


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
        counts, edges = histogram.counts[group], histogram.edges(group)
        least, most = min(edges[0], 0.0), max(edges[-1], 0.0)
        if least == most:
            return 0.0, 0.0
        filled = counts > 0
        centres, weights = ((edges[:-1] + edges[1:]) / 2)[filled], counts[filled]
        # Running sums give the error of all the values that round to one level in a few operations.
        mass, moment = (np.concatenate([[0.0], np.cumsum(weights * centres**power)]) for power in (0, 1))

        def best(lows: Values, highs: Values) -> tuple[float, float]:
            levels = _levels(lows, highs, format)
            cuts = np.searchsorted(centres, (levels[:, :-1] + levels[:, 1:]) / 2)
            cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=(0, len(centres)))
            errors = (levels * (levels * np.diff(mass[cuts]) - 2 * np.diff(moment[cuts]))).sum(1)
            return float(lows[errors.argmin()]), float(highs[errors.argmin()])

        if format.symmetric:
            least, most = -max(-least, most), max(-least, most)
        low, high = best(least * _SHARES, most * _SHARES)
        for _ in range(0 if format.symmetric else _ROUNDS):
            low, high = best(least * _SHARES, np.full_like(_SHARES, high))
            low, high = best(np.full_like(_SHARES, low), most * _SHARES)
        return best(np.maximum(low * _NEARBY, least), np.minimum(high * _NEARBY, most))


class Entropy(_Counting):
    """Searches for the threshold at which the quantized distribution has the least KL divergence from the real one."""

    def _ends(self, histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
        """The method of TensorRT's entropy calibration, over the format's own levels."""
        least, most = min(histogram.low[group], 0.0), max(histogram.high[group], 0.0)
        counts, edges = histogram.magnitudes(group)
        peak = edges[-1]
        used = int(np.flatnonzero(counts)[-1]) + 1
        merge = -(-used // _DENSITY_BINS)
        width = edges[1] * merge
        density = np.add.reduceat(counts[:used], np.arange(0, used, merge)).astype(np.float64)
        if len(density) < 3:
            return least, most
        # Zero is exact under any range, so the spike that a ReLU leaves there must not count.
        density[0] = density[1]

        def ends(threshold: float) -> tuple[float, float]:
            return (-threshold, threshold) if format.symmetric else (max(least, -threshold), min(most, threshold))

        def divergence(kept: int) -> float:
            low, high = ends(min(kept * width, peak))
            levels = np.unique(np.abs(_levels(np.array([low]), np.array([high]), format)))
            owners = np.searchsorted((levels[:-1] + levels[1:]) / 2, (np.arange(kept) + 0.5) * width)
            real = density[:kept].copy()
            real[-1] += density[kept:].sum()
            seen = real > 0
            # A level's count is spread evenly over its bins that hold anything. What was clipped is in no level.
            spread = np.bincount(owners, density[:kept])[owners[seen]] / np.bincount(owners, seen)[owners[seen]]
            spread, real = np.maximum(spread, 1e-4), real[seen]
            # Both are shares of all the values, so that a threshold which clips nearly everything cannot score well.
            return float((real * np.log(real / spread)).sum())

        fewest = min(len(density), max(len(code_values(format)) // 2, 8))
        tried = np.unique(np.linspace(fewest, len(density), max(len(density) // 8, 2)).astype(int))[::-1]
        return ends(min(min(tried, key=divergence) * width, peak))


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
