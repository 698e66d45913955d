"""Splits a cell's KL by position in the context, and by the records' categories."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qbench.stats.parts import POSITION_RANGES
from qbench.store.samples import KlSamples

_MOST_CATEGORIES = 40


def by_position(each_kl: NDArray[np.float64], scored: Sequence[Sequence[int]]) -> dict[str, KlSamples]:
    """`each_kl` has a value for every scored position of every window. Nothing if they all fall in one range."""
    positions = np.concatenate([np.asarray(one) for one in scored]) + 1  # of the tokens that are predicted
    window = np.repeat(np.arange(len(scored)), list(map(len, scored)))
    found = {}
    for name, (low, high) in POSITION_RANGES.items():
        if (inside := (low <= positions) & (positions < high)).any():
            counts, sums = np.bincount(window[inside]), np.bincount(window[inside], each_kl[inside])
            found[name] = KlSamples(
                positions=counts[counts > 0].tolist(), kl=(sums[counts > 0] / counts[counts > 0]).tolist()
            )
    return found if len(found) > 1 else {}


def by_category(kl: list[float], positions: list[int], categories: Sequence[str | None]) -> dict[str, KlSamples]:
    """Each list has an entry for every record."""
    found: dict[str, KlSamples] = {}
    for name, mean, count in zip(categories, kl, positions, strict=False):
        if name is not None and name not in POSITION_RANGES:
            part = found.setdefault(name, KlSamples(positions=[], kl=[]))
            part.positions.append(count)
            part.kl.append(mean)
    return dict(sorted(found.items())) if len(found) <= _MOST_CATEGORIES else {}


def category_notices(categories: Sequence[str | None]) -> list[str]:
    count = len(set(filter(None, categories)))
    notice = f"The records have {count} categories, so KL is not given for each. Merge them into {_MOST_CATEGORIES}."
    return [notice] if count > _MOST_CATEGORIES else []
