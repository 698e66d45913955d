"""Searches over a histogram for the range that suits a format best. It imports no torch."""

import functools

import numpy as np
from numpy.typing import NDArray

from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.ranges.histogram import Histogram, Values

# Shares of the full range to try. An outlier can be a hundred times the best range, so they are spaced by ratio.
_SHARES = np.geomspace(1, 2**-8, 129)
_NEARBY = np.geomspace(2 ** (1 / 16), 2 ** (-1 / 16), 17)
_ROUNDS = 3
# The divergence compares densities, which need bins that are finer than the codes and yet well filled.
_DENSITY_BINS = 2048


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


def least_error(counts: NDArray[np.int64], edges: Values, format: ActivationFormat) -> tuple[float, float]:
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


def least_divergence(histogram: Histogram, group: int, format: ActivationFormat) -> tuple[float, float]:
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
