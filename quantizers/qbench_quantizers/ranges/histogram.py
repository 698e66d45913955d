"""Counts of a stream of values, in a fixed amount of memory."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]

_LEAST_POWER = -140
_CHUNK = 1 << 20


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
