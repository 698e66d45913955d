"""One option for each tensor: the least KL within a size, or the least size within a KL. KLs are taken to add up."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

# A node limit, since a time limit would make the recipe depend on the machine's load.
_SOLVER = {"mip_rel_gap": 1e-4, "node_limit": 2000}
_SLACKS = (0, 1e-7, 1e-5, 1e-3)
_SUMS_KEPT, _POINTS = 2000, 400
_UNITS = 1e4  # the solver's tolerances are absolute, so its sums are brought to about this size


class Option(NamedTuple):
    nbytes: int
    kl: float
    format: str


Options = Mapping[str, Sequence[Option]]  # by tensor
Allocation = dict[str, Option]

_SIZE, _KL = 0, 1


def totals(allocation: Allocation) -> tuple[int, float]:
    return sum(one.nbytes for one in allocation.values()), sum(one.kl for one in allocation.values())


def least_kl(options: Options, nbytes: int, least_bytes: int = 0) -> Allocation:
    """Returns the allocation with the least KL within a size, or the smallest one if none fits.

    It has at least `least_bytes`, if any allocation within the size has.
    """
    best = _solve(options, _SIZE, nbytes)
    largest = sum(max(own).nbytes for own in options.values())
    return _filled(options, least_bytes, nbytes) or best if totals(best)[0] < least_bytes <= largest else best


def least_size(options: Options, kl: float) -> Allocation:
    """Returns the smallest allocation within a KL, or the one with the least KL if none fits."""
    return _solve(options, _KL, kl)


def front(options: Options) -> list[tuple[int, float]]:
    """Returns the Pareto front, or very nearly: sizes from the smallest, each with the least KL that it allows.

    Between two corners lies one large upgrade, such as the head's, and sizes that only other allocations fill. Those
    come from adding tensors one by one to a bounded list of the best sums so far.
    """
    sums = np.zeros((1, 2))
    for own in sorted(map(_useful, options.values()), key=lambda own: own[-1].nbytes - own[0].nbytes):
        sums = _thinned((sums[:, None] + np.array([one[:2] for one in own])).reshape(-1, 2), _SUMS_KEPT)
    corners = np.array([totals(allocation) for allocation in _walk(options)])
    return [(int(size), float(kl)) for size, kl in _thinned(np.concatenate([sums, corners]), _POINTS)]


def _thinned(points: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Returns the undominated points, cut down to the smallest and the best in each of `count` ranges of size."""
    points = points[np.lexsort(points.T[::-1])]
    points = points[np.r_[True, points[1:, _KL] < np.minimum.accumulate(points[:, _KL])[:-1]]]
    stretches = np.ceil((points[:, _SIZE] - points[0, _SIZE]) * (count / max(np.ptp(points[:, _SIZE]), 1)))
    return points[np.r_[stretches[1:] > stretches[:-1], True]]


def _walk(options: Options) -> Iterator[Allocation]:
    """Yields the corners of the front's convex hull, upgrading by KL saved per byte. It reuses one dict."""
    hulls = {name: _hull(_useful(own)) for name, own in options.items()}
    upgrades = [(_slope(*pair), name, pair[1]) for name, hull in hulls.items() for pair in pairwise(hull)]
    allocation = {name: hull[0] for name, hull in hulls.items()}
    yield allocation
    for _, name, option in sorted(upgrades):
        allocation[name] = option
        yield allocation


def _useful(options: Sequence[Option]) -> list[Option]:
    """Returns the undominated options: by rising size, each with less KL than the one before."""
    kept: list[Option] = []
    for option in sorted(options):
        if not kept or option.kl < kept[-1].kl:
            kept.append(option)
    return kept


def _slope(small: Option, large: Option) -> float:
    return (large.kl - small.kl) / (large.nbytes - small.nbytes)


def _hull(options: Sequence[Option]) -> list[Option]:
    hull: list[Option] = []
    for option in options:
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _corner(options: Options, bounded: int, limit: float) -> Allocation:
    """The best corner of the front within the limit, or else the nearest to it."""
    best: Allocation = {}
    for allocation in _walk(options):
        fits = totals(allocation)[bounded] <= limit
        if bounded == _SIZE and not fits and best:
            break
        best = dict(allocation)
        if bounded == _KL and fits:
            break
    return best


def _solve(options: Options, bounded: int, limit: float) -> Allocation:
    """Solves it as an integer program. The best corner bounds the answer, which prunes options and sets the scale."""
    best, aim = _corner(options, bounded, limit), 1 - bounded
    useful = [_useful(own) for own in options.values()]
    owners = np.array([index for index, own in enumerate(useful) for _ in own])
    flat = [option for own in useful for option in own]
    least = np.array([(own[0].nbytes, own[-1].kl) for own in useful], float)
    extra = np.array([option[:2] for option in flat], float) - least[owners]
    room, spent = limit - least[:, bounded].sum(), totals(best)[aim] - least[:, aim].sum()
    if room <= 0 or spent <= 0 or totals(best)[bounded] > limit:
        return best
    [kept] = np.nonzero((extra[:, bounded] <= room) & (extra[:, aim] <= spent * (1 + 1e-9)))

    # Within its tolerance the solver may overshoot, so its answer is checked exactly and the limit drawn in.
    for slack in _SLACKS:
        shares = extra[kept, aim] / spent, extra[kept, bounded] / room
        if (taken := _one_of_each(owners[kept], *shares, -np.inf, 1 - slack)) is None:
            break
        found = dict(zip(options, (flat[index] for index in kept[taken]), strict=True))
        if totals(found)[bounded] <= limit:
            return min(found, best, key=lambda allocation: totals(allocation)[aim])
    return best


def _filled(options: Options, least: int, most: int) -> Allocation | None:
    """The allocation with the least KL between two sizes. It may take options that a smaller one beats."""
    owners = np.array([index for index, own in enumerate(options.values()) for _ in own])
    flat = [option for own in options.values() for option in own]
    sizes, kls = np.array([option[:2] for option in flat], float).T
    typical = totals(_corner(options, _SIZE, most))[1] or kls.max() or 1.0
    for slack in _SLACKS:
        if (taken := _one_of_each(owners, kls / typical, sizes / most, least / most + slack, 1 - slack)) is None:
            break
        found = dict(zip(options, (flat[index] for index in np.flatnonzero(taken)), strict=True))
        if least <= totals(found)[0] <= most:
            return found
    return None


def _one_of_each(
    owners: NDArray[np.int64], aims: NDArray[np.float64], loads: NDArray[np.float64], low: float, high: float
) -> NDArray[np.bool_] | None:
    """Takes one option of each owner, for the least sum of `aims` with a sum of `loads` in a range. Both are near 1."""
    count = len(owners)
    one_each = sparse.csr_array((np.ones(count), (owners, np.arange(count))))
    within = optimize.LinearConstraint(loads * _UNITS, low * _UNITS, high * _UNITS)
    with _silenced():
        solved = optimize.milp(
            aims * _UNITS,
            constraints=[optimize.LinearConstraint(one_each, 1, 1), within],
            integrality=np.ones(count),
            bounds=optimize.Bounds(0, 1),
            options=dict(_SOLVER),
        )
    return None if solved.x is None else solved.x > 0.5


@contextmanager
def _silenced() -> Iterator[None]:
    """Discards standard output, where HiGHS prints some of its debugging whatever it is told."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
