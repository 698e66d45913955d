"""A figure for each parameter, laid out by layer and role. templates/parts.html draws it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qbench_quantizers.planning.roles import Role

# From light to dark, so that the order shows without colour vision too.
_RAMP = ((255, 250, 235), (254, 217, 142), (245, 140, 60), (200, 50, 35), (105, 10, 30))
_DARK_FROM = 0.66
_LEGEND_STEPS = 5


class Spot(NamedTuple):
    layer: int | None
    role: str
    value: float
    words: str  # what the square says
    tip: str


class Square(NamedTuple):
    words: str
    tip: str
    colour: str
    dark: bool


@dataclass(frozen=True)
class HeatMap:
    title: str
    caption: str
    roles: list[str]
    rows: list[tuple[str, list[list[Square]]]]  # a layer, and for each role its parameters
    legend: list[Square]


def heat_map(
    title: str, caption: str, spots: Iterable[Spot], show: Callable[[float], str], span: float | None = None
) -> HeatMap:
    """Colour follows the logarithm of the value, over at most a factor of `span` below the largest."""
    places: dict[tuple[int | None, str], list[Spot]] = defaultdict(list)
    for spot in spots:
        places[spot.layer, spot.role].append(spot)
    values = [spot.value for own in places.values() for spot in own if spot.value > 0] or [1.0]
    high = max(values)
    low = max(min(values), high / span) if span else min(values)

    def square(value: float, words: str, tip: str) -> Square:
        heat = math.log(max(value, low) / low) / math.log(high / low) if high > low else float(value > 0) / 2
        return Square(words, tip, _colour(heat), heat > _DARK_FROM)

    known = [role.value for role in Role]
    roles = sorted({role for _, role in places}, key=lambda role: known.index(role) if role in known else len(known))
    layers = sorted({layer for layer, _ in places}, key=lambda layer: -1 if layer is None else layer)
    rows = [
        (
            "other" if layer is None else str(layer),
            [[square(*spot[2:]) for spot in places.get((layer, role), ())] for role in roles],
        )
        for layer in layers
    ]
    marks: Sequence[float] = [low * (high / low) ** (step / (_LEGEND_STEPS - 1)) for step in range(_LEGEND_STEPS)]
    return HeatMap(title, caption, roles, rows, [square(mark, show(mark), "") for mark in marks] if high > low else [])


def _colour(heat: float) -> str:
    index = min(int(position := heat * (len(_RAMP) - 1)), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (position - index)):02x}" for a, b in pairs)
