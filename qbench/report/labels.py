"""Places labels on a plot so that none covers another, or a point."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len

# Labels are set in an 11 px monospaced font and held to this width, so their size is known without a font file.
CHARACTER_WIDTH = 6.6
LINE_HEIGHT = 14.0
MARKER_RADIUS = 6.0

_NEAR = 9.0
_DIRECTIONS = [(math.cos(a), -math.sin(a)) for a in map(math.radians, (0, 45, 180, 135, 90, 315, 225, 270))]
# What a label pays, in pixels of distance from its point, for lying on a line and for being easy to misread.
_LINE_COST, _DOUBT_COST = 24.0, 40.0

Point = tuple[float, float]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )

    def holds(self, other: "Box") -> bool:
        return (
            self.left <= other.left
            and other.right <= self.right
            and self.top <= other.top
            and other.bottom <= self.bottom
        )

    def nearest(self, point: Point) -> Point:
        return min(max(point[0], self.left), self.right), min(max(point[1], self.top), self.bottom)

    def crossed_by(self, start: Point, end: Point) -> bool:
        if not self.overlaps(around(start, end, 0.01)):
            return False
        dx, dy = end[0] - start[0], end[1] - start[1]
        sides = [(x - start[0]) * dy - (y - start[1]) * dx for x in self[::2] for y in self[1::2]]
        return min(sides) < 0 < max(sides)


@dataclass(frozen=True)
class Label:
    text: str
    box: Box
    leader: tuple[Point, Point] | None  # from the label to its point, where it is not plain which that is

    @property
    def width(self) -> float:
        return CHARACTER_WIDTH * max(cell_len(self.text), 1)


def around(start: Point, end: Point, margin: float) -> Box:
    (left, right), (top, bottom) = sorted((start[0], end[0])), sorted((start[1], end[1]))
    return Box(left - margin, top - margin, right + margin, bottom + margin)


def label_box(text: str, left: float, middle: float) -> Box:
    """The text with 2 px to spare on each side."""
    width = CHARACTER_WIDTH * max(cell_len(text), 1) + 4
    return Box(left, middle - LINE_HEIGHT / 2, left + width, middle + LINE_HEIGHT / 2)


def place(
    texts: Sequence[str], points: Sequence[Point], frame: Box, lines: Sequence[Box], reach: float
) -> list[Label | None]:
    """A label for each point, as near as there is room, and None where there is none within `reach`."""
    markers = [around(point, point, MARKER_RADIUS) for point in points]
    placed: list[Label] = []
    labels: list[Label | None] = []
    for text, point in zip(texts, points, strict=True):
        taken = markers + [label.box for label in placed]
        best, best_cost = None, math.inf
        for distance, box in _candidates(text, point, reach):
            if distance >= best_cost:
                break
            if not frame.holds(box) or any(map(box.overlaps, taken)):
                continue
            # Without a leader, a label that is about as near to another point could belong to either.
            doubtful = any(
                math.dist(other, point) > 3 and math.dist(box.nearest(other), other) < distance + 4 for other in points
            )
            leader = (box.nearest(point), point) if distance > _NEAR else None
            cost = distance + _LINE_COST * any(map(box.overlaps, lines)) + _DOUBT_COST * (doubtful and not leader)
            cost += _DOUBT_COST * sum(box.crossed_by(*other.leader) for other in placed if other.leader)
            # Two names side by side would read as one.
            widened = box._replace(left=box.left - 12, right=box.right + 12)
            cost += _DOUBT_COST * any(widened.overlaps(other.box) for other in placed)
            if leader:
                cost += _DOUBT_COST * sum(other.box.crossed_by(*leader) for other in placed)
            if cost < best_cost:
                best, best_cost = Label(text, box, leader), cost
        labels.append(best)
        placed += [best] if best else []
    return labels


def _candidates(text: str, point: Point, reach: float) -> Iterator[tuple[float, Box]]:
    width, distance = label_box(text, 0, 0).right, _NEAR
    while distance <= reach:
        for dx, dy in _DIRECTIONS:
            side, level = round(dx), round(dy)
            left = point[0] + distance * dx + (side - 1) * width / 2
            yield distance, label_box(text, left, point[1] + distance * dy + level * LINE_HEIGHT / 2)
        distance += 11


def spread(wanted: Sequence[float], top: float, bottom: float) -> list[float]:
    """Heights near those wanted, in the same order and a line apart. There must be room for all."""
    order = sorted(range(len(wanted)), key=lambda index: wanted[index])
    heights, limit = list(wanted), top
    for index in order:
        heights[index] = max(heights[index], limit)
        limit = heights[index] + LINE_HEIGHT
    limit = bottom
    for index in reversed(order):
        heights[index] = min(heights[index], limit)
        limit = heights[index] - LINE_HEIGHT
    return heights
