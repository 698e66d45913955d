"""What each plot shows, as plain data. A plot whose data are unchanged need not be drawn again."""

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.fronts import KL, Front, Measure, comparable
from qbench.stats.parts import POSITION_RANGES, part_of
from qbench.stats.table import SPECS, is_speedup
from qbench.store.results import BASELINE, Cell

_LINEAR_SPEED_RANGE = 6  # beyond this factor, one noisy timing would press every point into a corner
_LINEAR_SIZE_RANGE = 2
_CROWD, _FAR = 6, 1.3  # this many schemes need the room of a baseline that is this factor beyond them all
_MOST_CURVES, _MOST_PARTS = 8, 12


class Axis(NamedTuple):
    title: str
    log: bool = False
    ticks: str = "{x:g}"
    margin: float = 1.4  # on a log axis, the least factor between the outermost value and the end


class Point(NamedTuple):
    """One cell. `x` and `y` hold the value, then the two ends of its interval if it has one."""

    name: str
    style: int  # a scheme has the same colour and marker in each of its model's plots
    kind: Literal["front", "beaten", "unranked"]
    tip: str
    x: list[float]
    y: list[float]


class Square(NamedTuple):
    """One parameter in a heat map."""

    layer: int | None
    role: str
    value: float
    words: str
    tip: str


@dataclass
class Plot:
    title: str
    caption: str


@dataclass
class FrontPlot(Plot):
    x: Axis
    y: Axis
    points: list[Point]
    line: list[tuple[float, float]]
    width: float  # of the axes, in inches
    front_on_left: bool = False


@dataclass
class LayerPlot(Plot):
    curves: list[tuple[str, dict[int | None, float]]]  # a name, and the error by layer


@dataclass
class PartPlot(Plot):
    """KL in each part of the data. A figure is its value, then any interval's ends; one that is missing is empty."""

    x_title: str
    parts: list[str]
    curves: list[tuple[str, int, list[list[float]]]]  # a name, a style, and a figure for each part


@dataclass
class HeatMap(Plot):
    """Colour follows the logarithm of the value, over at most a factor of `span` below the largest."""

    squares: list[Square]
    unit: str
    span: float | None = None


def front_plot(front: Front, estimates: Sequence[tuple[float, float]] = (), width: float = 4.2) -> FrontPlot:
    """Quality against size or speed, with intervals and the Pareto front. `estimates` replace the front's line."""
    quality, against, members = front.quality, front.against, {cell.id for cell in front.members}
    far, (prefix, remark) = _far_baseline(front), _shared_start(front.cells)
    shown = [cell for cell in front.measured if cell is not far]
    styles = {cell.id: style for style, cell in enumerate(front.cells)}
    xs = [x for cell in shown for x in _extent(cell, against.key_in(cell))] + [x for x, _ in estimates]
    ys = [y for cell in shown for y in _extent(cell, quality.key)] + [y for _, y in estimates]
    unit, scale = text.byte_unit(max(xs)) if against.kind == "size" else ("", 1)
    points = [
        Point(
            cell.scheme.removeprefix(prefix),
            styles[cell.id],
            "front" if cell.id in members else "beaten" if cell.sound else "unranked",
            f"{cell.scheme} ({cell.status}): {against.name} {against.of(cell)}, {quality.name} {quality.of(cell)}",
            [x / scale for x in _extent(cell, against.key_in(cell))],
            _extent(cell, quality.key),
        )
        for cell in sorted(shown, key=quality.cost, reverse=not quality.higher_is_better)
    ]
    # Steps, as nothing lies between two schemes: quality stays as it is until the next one is reached.
    corners = [
        (_extent(cell, against.key_in(cell))[0], _extent(cell, quality.key)[0])
        for cell in front.members
        if cell is not far
    ]
    steps = [(x, y) for at, (x, _) in enumerate(corners) for _, y in corners[max(at - 1, 0) : at + 1]]
    size = Axis(f"{against.name}, {unit}", log=0 < _LINEAR_SIZE_RANGE * min(xs) < max(xs), margin=1.15)
    x = size if unit else _speed_axis(against, front.measured[0], xs)
    y_unit = SPECS[quality.key].unit if quality.key in SPECS else ""
    is_error = quality.kind != "task" or quality.is_divergence
    y = Axis(quality.name + (y_unit and f", {y_unit}"), log=is_error and min(ys) >= 0 and max(ys) > 0)
    caption = f"Better is {'up' if quality.higher_is_better else 'down'} and to the "
    caption += "right." if against.higher_is_better else "left."
    caption += f" The baseline, at {against.of(far)} and {quality.name} 0, is left out." if far else ""
    caption += " A log scale has no zero, so 0 has a strip of its own below the break." * (y.log and 0 in ys)
    caption += " The points are measured. The line is the estimated best KL at each size." * bool(estimates)
    line = [(x / scale, y) for x, y in estimates or steps]
    return FrontPlot(front.title, caption + remark, x, y, points, line, width, front_on_left=bool(unit))


def _shared_start(cells: list[Cell]) -> tuple[str, str]:
    """A long start that the names of the files share, or else of all schemes, and a sentence that it is left out."""
    every = [cell.scheme for cell in cells if cell.scheme != BASELINE]
    names = [cell.scheme for cell in cells if "file" in cell.protocol] or every
    shared = os.path.commonprefix([name[:-1] for name in names])  # noqa: RUF071 (they are not paths)
    found = re.match(r".{7,}[-.]", shared)
    if not (found and names[1:]) or len({name.removeprefix(found[0]) for name in every}) < len(every):
        return "", ""
    return found[0], f' Names are shown without "{found[0]}".'


def _far_baseline(front: Front) -> Cell | None:
    """The baseline, where it has no error by definition, and is so large or slow as to press the schemes together."""
    others = [abs(front.against.cost(cell)) for cell in front.measured if cell.scheme != BASELINE]
    baseline = next((cell for cell in front.measured if cell.scheme == BASELINE), None)
    if baseline is None or front.quality.kind == "task" or front.quality.cost(baseline) or len(others) < _CROWD:
        return None
    own = abs(front.against.cost(baseline))
    return (
        baseline if (_FAR * own < min(others) if front.against.higher_is_better else own > _FAR * max(others)) else None
    )


def _extent(cell: Cell, key: str) -> list[float]:
    metric = cell.metrics[key]
    values = [value for value in (metric.value, metric.low, metric.high) if value is not None]
    values = values if len(values) == 3 and metric.low != metric.high else values[:1]
    # An axis' margins would overflow near a float's limits. The tooltip still has the figure.
    return [max(min(value, 1e100), -1e100) if abs(value) > 1e-100 else 0.0 for value in values]


def _speed_axis(measure: Measure, cell: Cell, values: list[float]) -> Axis:
    log = 0 < _LINEAR_SPEED_RANGE * min(values) < max(values)
    if is_speedup(measure.key):
        return Axis(f"{'decode ' * measure.decodes}speed-up over {cell.timed_against}", log, "{x:g}x")
    return Axis("decode speed, tokens a second" if measure.decodes else "items a second", log)


def layer_plot(cells: list[Cell]) -> LayerPlot | None:
    """Each scheme's weight error, layer by layer. None where no error was stored."""
    prefix, remark = _shared_start(cells)
    curves = [
        (cell.scheme.removeprefix(prefix), errors)
        for cell in cells
        if (errors := {layer: error for layer, error in plans.error_by_layer(cell.plan).items() if error > 0})
    ]
    caption = "The norm of the error over the norm of the weights, for each layer's packed tensors. "
    if any(None in errors for _, errors in curves):
        caption += '"other" is what is packed outside the layers, such as the head. '
    caption += "Each row's bars start at 0 and have a scale of their own. A layer with nothing packed has no bar."
    curves.sort(key=lambda curve: -statistics.median(curve[1].values()))
    return LayerPlot("Weight error by layer", caption + remark, curves) if curves else None


def part_plots(cells: list[Cell], fronts: list[Front]) -> list[PartPlot]:
    """KL by category and by position in the context, where there are two or more to compare."""
    figures = {
        cell.id: {part: _extent(cell, key) for key in cell.metrics if (part := part_of(key)) and _positive(cell, key)}
        for cell in comparable(cells, KL)
        if cell.sound
    }
    measured = [cell for cell in cells if figures.get(cell.id)]
    shown, (prefix, remark) = _few(measured, fronts), _shared_start(cells)
    remark += f" These are {len(shown)} of {len(measured)} schemes; the table has all." * (len(shown) < len(measured))

    def plot(title: str, x_title: str, parts: list[str], caption: str) -> PartPlot:
        curves = [
            (cell.scheme.removeprefix(prefix), style, [figures[cell.id].get(part, []) for part in parts])
            for style, cell in enumerate(cells)
            if any(cell is one for one in shown) and figures[cell.id].keys() & parts
        ]
        return PartPlot(title, f"{caption} Bars are 95% intervals.{remark}", x_title, parts, curves)

    def level(part: str) -> float:
        return statistics.geometric_mean(figures[cell.id][part][0] for cell in shown if part in figures[cell.id])

    found = dict.fromkeys(part for cell in shown for part in figures[cell.id])
    categories = sorted((part for part in found if part not in POSITION_RANGES), key=level, reverse=True)
    ranges = [part for part in POSITION_RANGES if part in found]
    order = "The category that suffers most comes first."
    order += f" The table has {len(categories) - _MOST_PARTS} more." * (len(categories) > _MOST_PARTS)
    plots = [
        plot("KL by category", "", categories[:_MOST_PARTS], order),
        plot(
            "KL by position", "position in the context, tokens", ranges, "A line that rises does worse in long texts."
        ),
    ]
    return [one for one in plots if len(one.parts) > 1]


def _positive(cell: Cell, key: str) -> bool:
    """Whether a log axis has a place for the figure."""
    return cell.value(key) is not None and _extent(cell, key)[0] > 0


def _few(cells: list[Cell], fronts: list[Front]) -> list[Cell]:
    """As many as can be told apart: evenly along the front against size, and then those with the least KL."""
    ids = {cell.id for cell in cells}
    leaders = [cell.id for front in fronts if front.against.kind == "size" for cell in front.members if cell.id in ids]
    if len(leaders) > _MOST_CURVES:
        leaders = [leaders[round(at * (len(leaders) - 1) / (_MOST_CURVES - 1))] for at in range(_MOST_CURVES)]
    chosen = list(dict.fromkeys([*leaders, *(cell.id for cell in sorted(cells, key=KL.cost))]))[:_MOST_CURVES]
    return [cell for cell in cells if cell.id in chosen]


def model_plots(cells: list[Cell], fronts: list[Front]) -> list[Plot]:
    return [*map(front_plot, fronts), *part_plots(cells, fronts), *filter(None, [layer_plot(cells)])]
