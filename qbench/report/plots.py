"""The geometry of the page's plots; templates/plots.html draws it as SVG.

A plotting library would take longer to import and lay out than a cached run takes for everything else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from rich.cells import cell_len

from qbench.report import labels, text
from qbench.report.axes import linear_axis, log_axis
from qbench.report.content import plans
from qbench.report.content.fronts import Front, Measure
from qbench.report.labels import LINE_HEIGHT, Box, Label, Point
from qbench.store.results import Cell

_WIDTH, _HEIGHT = 460.0, 340.0
_LEFT, _TOP, _RIGHT, _BELOW = 62.0, 10.0, 12.0, 44.0
_WIDE = 956.0  # two plots side by side
_ZERO_STRIP = 34.0
_LONGEST_LABEL = 22  # characters; a longer name becomes a number, explained under the plot
_LINEAR_SPEED_RANGE = 6
_NAME_REACH = 90.0
# Okabe and Ito's colours, which colour-blind readers can tell apart, less their yellow. Then they repeat, dashed.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#333333", "#e69f00", "#56b4e9")
_DASHES = ("none", "6 3", "2 3", "9 3 2 3")


@dataclass(frozen=True)
class Marker:
    at: Point
    kind: str  # "front", "beaten" or "unranked"
    tip: str
    bars: list[tuple[Point, Point]]
    label: Label | None


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    dashes: str
    runs: list[list[Point]]  # unbroken stretches
    label: Label


@dataclass
class Plot:
    title: str
    caption: str
    height: float
    frame: Box
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    width: float = _WIDTH
    axis_break: float | None = None  # the height of the cut between a log axis and its strip for zero
    front: list[Point] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    key: list[tuple[str, str]] = field(default_factory=list)  # a number on the plot, and the name it stands for


def front_plot(front: Front, curve: Sequence[Point] = (), *, wide: bool = False) -> Plot:
    """Quality against size or speed, with intervals and the front. A `curve` of estimates takes the front's place."""
    quality, against, cells = front.quality, front.against, front.measured
    width, height = _WIDE if wide else _WIDTH, _HEIGHT + 8 * max(len(cells) - 10, 0) + 100 * wide
    frame = Box(_LEFT, _TOP, width - _RIGHT, height - _BELOW)
    x_values = [value for cell in cells for value in _extent(cell, against)] + [x for x, _ in curve]
    x_axis = linear_axis(x_values, frame.left, frame.right, from_zero=against.kind == "size" and not curve)
    x_title, x_show = _x_wording(against, max(x_values), cells[0].timed_against)
    # One noisy timing would otherwise press every point into a corner.
    if against.kind == "speed" and 0 < _LINEAR_SPEED_RANGE * min(x_values) < max(x_values):
        x_axis, x_title = log_axis(x_values, frame.left, frame.right), f"{x_title} (log scale)"
    y_pixel, y_ticks, axis_break, log = _quality_axis(quality, cells, [y for _, y in curve], frame)
    plot = Plot(
        title=front.title,
        caption=f"Better is {'up' if quality.higher_is_better else 'down'} and to the "
        f"{'right' if against.higher_is_better else 'left'}."
        + (" A log scale has no zero, so 0 has a strip of its own below the break." if axis_break else ""),
        height=height,
        frame=frame,
        x_title=x_title,
        y_title=quality.name + (", nats" if quality.kind == "kl" else "") + (" (log scale)" if log else ""),
        x_ticks=[(x_axis.pixel(tick), x_show(tick)) for tick in x_axis.ticks()],
        y_ticks=y_ticks,
        width=width,
        axis_break=axis_break,
        front=[(x_axis.pixel(x), y_pixel(y)) for x, y in curve],
    )

    points, bars = {}, {}
    for cell in cells:
        x, *x_ends = map(x_axis.pixel, _extent(cell, against))
        y, *y_ends = map(y_pixel, _extent(cell, quality))
        points[id(cell)] = (x, y)
        bars[id(cell)] = list(pairwise((end, y) for end in x_ends)) + list(pairwise((x, end) for end in y_ends))
    # Steps, as nothing lies between two schemes: quality stays as it is until the next one is reached.
    for cell in () if curve else front.members:
        x, y = points[id(cell)]
        plot.front += [(x, plot.front[-1][1]), (x, y)] if plot.front else [(x, y)]
    lines = [labels.around(*line, 1) for line in (*pairwise(plot.front), *(b for own in bars.values() for b in own))]
    if axis_break:
        lines.append(labels.around((frame.left, axis_break), (frame.right, axis_break), 1))

    members = {cell.id for cell in front.members}
    placed = _label_points(cells, list(points.values()), plot, lines)
    for cell, label in zip(cells, placed, strict=True):
        kind = "front" if cell.id in members else "beaten" if cell.sound else "unranked"
        tip = f"{cell.scheme} ({cell.status}): {against.name} {against.of(cell)}, {quality.name} {quality.of(cell)}"
        plot.markers.append(Marker(points[id(cell)], kind, tip, bars[id(cell)], label))
    return plot


def _extent(cell: Cell, measure: Measure) -> list[float]:
    """The value, then the two ends of its interval if it has one."""
    metric = cell.metrics[measure.key]
    assert metric.value is not None
    if metric.low is None or metric.high is None or metric.low == metric.high:
        return [metric.value]
    return [metric.value, metric.low, metric.high]


def _x_wording(measure: Measure, largest: float, yardstick: str) -> tuple[str, Callable[[float], str]]:
    if measure.kind == "size":
        unit, scale = text.byte_unit(largest)
        return f"size, {unit}", lambda tick: f"{tick / scale:g}"
    if measure.key.endswith("_speedup"):
        return f"{'decode ' * measure.decodes}speed-up over {yardstick}", "{:g}x".format
    return "decode speed, tokens a second" if measure.decodes else "items a second", "{:g}".format


def _quality_axis(
    measure: Measure, cells: list[Cell], more: list[float], frame: Box
) -> tuple[Callable[[float], float], list[tuple[float, str]], float | None, bool]:
    """The height of a value, the ticks, the height of the axis break if there is one, and whether the axis is log."""
    values = [value for cell in cells for value in _extent(cell, measure)] + more
    positive = [value for value in values if value > 0]
    if measure.kind == "task" or not positive or min(values) < 0:
        axis = linear_axis(values, frame.bottom, frame.top)
        return axis.pixel, [(axis.pixel(tick), f"{tick:g}") for tick in axis.ticks()], None, False
    axis_break = frame.bottom - _ZERO_STRIP if len(positive) < len(values) else None
    axis, zero = log_axis(positive, axis_break - 8 if axis_break else frame.bottom, frame.top), frame.bottom - 14
    ticks = [(axis.pixel(tick), f"{tick:g}") for tick in axis.ticks()] + ([(zero, "0")] if axis_break else [])
    return lambda value: axis.pixel(value) if value > 0 else zero, ticks, axis_break, True


def _label_points(cells: list[Cell], points: list[Point], plot: Plot, lines: list[Box]) -> list[Label | None]:
    """Names where all of them fit near their points, and otherwise numbers, which need far less room."""
    names = [text.visible(cell.scheme) for cell in cells]
    texts = _shortened(names)
    placed = labels.place(texts, points, plot.frame, lines, _NAME_REACH)
    if None in placed:
        texts = [f"#{number}" for number in range(1, len(names) + 1)]
        placed = labels.place(texts, points, plot.frame, lines, _WIDTH)
    plot.key = [(short, name) for short, name in zip(texts, names, strict=True) if short != name]
    return placed


def _shortened(names: list[str]) -> list[str]:
    return [name if cell_len(name) <= _LONGEST_LABEL else f"#{number}" for number, name in enumerate(names, 1)]


def layer_plot(cells: list[Cell], *, wide: bool) -> Plot | None:
    """Each scheme's weight error, layer by layer. None where no error was stored."""
    curves = {
        text.visible(cell.scheme): errors
        for cell in cells
        if (errors := {layer: error for layer, error in plans.error_by_layer(cell.plan).items() if error > 0})
    }
    if not curves:
        return None
    texts = _shortened(list(curves))
    width = _WIDE if wide else _WIDTH
    height = max(_HEIGHT, LINE_HEIGHT * (len(curves) + 1) + _TOP + _BELOW)
    margin = max(labels.label_box(short, 0, 0).right for short in texts) + 20
    frame = Box(_LEFT, _TOP, width - margin, height - _BELOW)
    y_axis = log_axis([error for errors in curves.values() for error in errors.values()], frame.bottom, frame.top)

    # Tensors outside the layers get a place of their own on the left, away from the labels.
    layers = sorted({layer for errors in curves.values() for layer in errors if layer is not None})
    outside = frame.left + 22 if any(None in errors for errors in curves.values()) else None
    x_axis = linear_axis(layers or [0], outside + 22 if outside else frame.left, frame.right)
    x_ticks = [(x_axis.pixel(tick), f"{tick:g}") for tick in x_axis.ticks() if tick == int(tick) and tick in layers]

    runs = []
    for errors in curves.values():
        own: list[list[Point]] = [[(outside, y_axis.pixel(errors[None]))]] if outside and None in errors else []
        for layer in filter(errors.__contains__, layers):
            own += [] if layer - 1 in errors else [[]]
            own[-1].append((x_axis.pixel(layer), y_axis.pixel(errors[layer])))
        runs.append(own)
    heights = labels.spread([own[-1][-1][1] for own in runs], frame.top + LINE_HEIGHT / 2, frame.bottom)
    series = []
    for index, (name, short, own, middle) in enumerate(zip(curves, texts, runs, heights, strict=True)):
        box = labels.label_box(short, frame.right + 18, middle)
        # Where a curve repeats an earlier one, dashes let both be seen.
        repeats = sum(earlier[-1] == own[-1] for earlier in runs[:index])
        dashes = _DASHES[(index // len(_COLOURS) + repeats) % len(_DASHES)]
        label = Label(short, box, ((box.left, middle), own[-1][-1]))
        series.append(Series(name, _COLOURS[index % len(_COLOURS)], dashes, own, label))
    return Plot(
        title="Weight error by layer",
        caption="The norm of the error over the norm of the weights, for each layer's packed tensors. "
        + ('"other" is what is packed outside the layers, such as the head. ' if outside else "")
        + "A layer with nothing packed, or with no error, has no point.",
        height=height,
        frame=frame,
        x_title="layer",
        y_title="relative error (log scale)",
        x_ticks=([(outside, "other")] if outside else []) + x_ticks,
        y_ticks=[(y_axis.pixel(tick), f"{100 * tick:g}%") for tick in y_axis.ticks()],
        width=width,
        series=series,
        key=[(short, name) for short, name in zip(texts, curves, strict=True) if short != name],
    )
