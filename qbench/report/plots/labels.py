"""Finds a place for each dot's name, where it covers nothing and cannot be taken for another dot's.

All lengths are in points, from the lower left corner of the axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_DOT = 4.0  # a marker's radius, and a little air
_DISTANCES = (6, 14, 22, 32, 44, 60, 80)
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_ALONG = np.linspace(0, 1, 40)[:, None, None]  # where a pointer is checked for what it crosses
_COVERING = 12  # a name goes this much further away to cover no line
_MISLEADING = 60  # and this much to stand beside no other dot


class Place(NamedTuple):
    """`at` is the point of the name's box that is nearest its dot."""

    at: tuple[float, float]
    side: tuple[int, int]  # where the box lies from there: -1, 0 or 1, rightwards and upwards
    pointer: bool  # whether it takes a line to tell which dot is meant


def place_names(dots: Array, sizes: Sequence[tuple[float, float]], room: Array, lines: Array) -> list[Place | None]:
    """A place for each name of these sizes, or None where there is no room. Earlier names choose first.

    Dots beyond the last size get no name. Names avoid `lines` where they can: each is left, bottom, right and top.
    """
    distances = np.repeat(_DISTANCES, len(_ANGLES))
    ways = np.tile(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1), (len(_DISTANCES), 1))
    sides = np.sign(ways.round(6))
    markers = np.hstack([dots - _DOT, dots + _DOT])
    names, pointers = np.empty((0, 4)), np.empty((0, 4))
    places: list[Place | None] = []
    for at, (dot, size) in enumerate(zip(dots, sizes, strict=False)):
        ends = dot + distances[:, None] * ways
        corners = ends + (sides - 1) / 2 * size
        boxes = np.hstack([corners, corners + size])
        apart = np.hypot(*(dots - dot).T)
        # Beside its dot and well clear of all others, a name needs no pointer.
        near = _overlaps(boxes, np.delete(markers, at, axis=0) + np.array([-6, -5, 6, 5])) > 0
        plain = (distances == _DISTANCES[0]) & ~near
        steps = np.tile(dot + _ALONG * (ends - dot), 2)
        crossed = _overlaps(steps, np.vstack([markers[apart > 2 * _DOT], names, pointers])).any(axis=0)
        free = (corners >= 0).all(axis=1) & (boxes[:, 2:] <= room).all(axis=1)
        free &= _overlaps(boxes, np.vstack([markers, names, pointers])) == 0
        free &= plain | ((distances > _DISTANCES[0]) & ~crossed)
        if not free.any():
            places.append(None)
            continue
        cost = distances + _COVERING * _overlaps(boxes, lines) + 3 * abs(ways[:, 1]) + (sides[:, 0] < 0)
        cost += _MISLEADING * near
        best = int(np.where(free, cost, np.inf).argmin())
        places.append(
            Place((ends[best, 0], ends[best, 1]), (int(sides[best, 0]), int(sides[best, 1])), not plain[best])
        )
        names = np.vstack([names, boxes[best] + [-2, 0, 2, 0]])
        beyond_dot = steps[_ALONG.ravel() * distances[best] > 2 * _DOT, best]
        pointers = np.vstack([pointers, beyond_dot[::2] + np.array([-1.5, -1.5, 1.5, 1.5])])
    return places


def _overlaps(boxes: Array, others: Array) -> NDArray[np.int64]:
    """How many of `others` each box overlaps."""
    left, bottom, right, top = (boxes[..., side, None] for side in range(4))
    hits = (left < others[:, 2]) & (right > others[:, 0]) & (bottom < others[:, 3]) & (top > others[:, 1])
    return np.asarray(hits.sum(axis=-1))


def spread(heights: Array, gap: float) -> list[float]:
    """Heights that are `gap` apart or more, in the order of these, and as near to them as can be."""
    order = np.argsort(heights, kind="stable")
    runs: list[list[float]] = []  # of names that touch, each as where the lowest name would be if all did
    for rank, index in enumerate(order):
        runs.append([heights[index] - rank * gap])
        while len(runs) > 1 and np.mean(runs[-2]) > np.mean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    moved = np.array([np.mean(run) for run in runs for _ in run]) + gap * np.arange(len(order))
    return [float(height) for height in moved[np.argsort(order)]]
