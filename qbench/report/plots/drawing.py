"""Draws plots with matplotlib. Importing it takes half a second, so this module is imported only to draw."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from html import escape
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from rich.cells import cell_len

from qbench.report.plots.data import Axis, FrontPlot, HeatMap, LayerPlot, PartPlot, Plot
from qbench.report.plots.labels import Array, place_names, spread
from qbench.report.text import significant, xml_safe
from qbench_quantizers.planning.roles import Role

_INK, _QUIET, _FRONT, _GRID, _PAPER = "#1b2330", "#5c6675", "#a9c7ee", "#edf0f4", "#ffffff"
# report.css has a light and a dark colour of each of these names.
_THEMED = {_INK: "ink", _QUIET: "quiet", _FRONT: "front", _GRID: "grid", _PAPER: "paper", "#0072b2": "blue"}
# Okabe and Ito's colours, which colour-blind readers can tell apart, less their yellow. With the markers, 77 pairs.
_COLOURS = (_INK, "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_BARS = "#5b8fd0"
_MARKERS = "os^DvP<d>*p"
_NAME_SIZE, _NAME_HEIGHT = 8, 10  # points
_LONGEST_NAME, _MOST_NAMES = 32, 40  # others go in a legend
_KINDS = {"front": "on the Pareto front", "beaten": "off the front", "unranked": "did not pass"}
_STYLE = {
    **{"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42},  # names stay text, as they are written
    **{"font.size": 9, "legend.fontsize": 8, "legend.frameon": False, "lines.markersize": 5.5},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "grid.color": _GRID},
    **{"axes.titlelocation": "left", "axes.titleweight": "bold", "axes.titlesize": 11, "text.color": _INK},
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _QUIET),
}
_UNDATED: dict[str, dict[str, Any]] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
}


def render(plot: Plot, kind: str, salt: str = "qbench") -> bytes:
    """A "png", "pdf" or "svg" file. The same plot gives the same bytes. An SVG's ids derive from `salt`."""
    output = io.BytesIO()
    with style.context(["default", _STYLE | {"svg.hashsalt": salt}]), warnings.catch_warnings():
        if kind == "svg":  # the reader's fonts draw its text
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw(plot)
        figure.savefig(output, format=kind, dpi=200, bbox_inches="tight", metadata=_UNDATED.get(kind))
    if kind != "svg":
        return output.getvalue()
    tips = {artist.get_gid(): artist.get_label() for artist in figure.axes[0].get_children() if artist.get_gid()}

    def group(found: re.Match[str]) -> str:
        """matplotlib writes no tooltips, and its groups' ids would repeat in a page of several plots."""
        return f"<g><title>{escape(xml_safe(str(tips[found[1]])))}</title>" if found[1] in tips else "<g>"

    source = re.sub(r'<g id="([^"]*)">', group, output.getvalue().decode())
    return source[source.index("<svg") :].encode()


def themed(plot: Plot, salt: str) -> str:
    """An SVG element that takes its background, text and rules from the page's light or dark colours."""
    source = render(plot, "svg", salt).decode()

    def recolour(attribute: re.Match[str]) -> str:
        return re.sub("|".join(_THEMED), lambda colour: f"var(--{_THEMED[colour[0]]})", attribute[0])

    return re.sub(r'<\w+ [^<>]*?style="[^"]*"', recolour, source)


def draw(plot: Plot) -> Figure:
    """The figure is as large as its axes, and saving adds what lies around them. An artist with a gid has a tooltip."""
    figure = Figure(figsize=(4.2, 3.5), dpi=72)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_title(xml_safe(plot.title), pad=24)
    match plot:
        case FrontPlot():
            figure.set_figwidth(plot.width)
            _draw_front(figure, axes, plot)
        case LayerPlot():
            _draw_layers(figure, axes, plot)
        case PartPlot():
            _draw_parts(figure, axes, plot)
        case HeatMap():
            _draw_heat(figure, axes, plot)
    return figure


def _marker(style: int, kind: str = "front") -> dict[str, Any]:
    colour, marker = _COLOURS[style % len(_COLOURS)], "x" if kind == "unranked" else _MARKERS[style % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": _PAPER if kind == "beaten" else colour}


def _draw_front(figure: Figure, axes: Axes, plot: FrontPlot) -> None:
    axes.plot(*zip(*plot.line, strict=True), color=_FRONT, linewidth=2)
    dots, segments = [], list(pairwise(plot.line))
    for at, point in enumerate(plot.points):
        (x, *x_ends), (y, *y_ends) = point.x, point.y
        marker = _marker(point.style, point.kind)
        for xs, ys in ((x_ends, [y, y]), ([x, x], y_ends)):
            if xs and ys:
                axes.plot(xs, ys, color=marker["color"], linewidth=1, zorder=2.5)
                segments.append(((xs[0], ys[0]), (xs[1], ys[1])))
        order = 4 if point.kind == "front" else 3
        (dot,) = axes.plot(x, y, linestyle="", zorder=order, gid=f"point-{at}", label=point.tip, **marker)
        dots.append(dot)
    _set_axis(axes, "x", plot.x, [x for point in plot.points for x in point.x] + [x for x, _ in plot.line])
    _set_axis(axes, "y", plot.y, [y for point in plot.points for y in point.y] + [y for _, y in plot.line])
    if plot.front_on_left:  # room for the leaders' names
        axes.set_xlim(left=axes.transData.inverted().transform((-0.12 * axes.bbox.width, 0))[0])
    kinds = {point.kind for point in plot.points}
    key = [Line2D([], [], linestyle="", label=_KINDS[kind], **_marker(0, kind)) for kind in _KINDS if kind in kinds]
    if any(point.x[1:] or point.y[1:] for point in plot.points):
        key.append(Line2D([], [], color=_INK, linewidth=1, label="95% interval"))
    axes.legend(handles=key, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, handlelength=0.8)
    unnamed = _name_dots(
        axes, plot, np.sort(axes.transData.transform(np.reshape(segments, (-1, 2))).reshape(-1, 2, 2), 1)
    )
    if unnamed:
        _name_in_legend(figure, [(dots[at], plot.points[at].name) for at in unnamed])


def _name_dots(axes: Axes, plot: FrontPlot, segments: Array) -> list[int]:
    """Writes names beside their dots, the front's first and in bold. Returns the points for which there is no room."""
    order = sorted(range(len(plot.points)), key=lambda at: (plot.points[at].kind != "front", -at))
    points = [plot.points[at] for at in order]
    fonts = [FontProperties(size=_NAME_SIZE, weight="bold" if one.kind == "front" else "normal") for one in points]
    names = [xml_safe(point.name) for point in points]
    widths = [_width(name, font) for name, font in zip(names[:_MOST_NAMES], fonts, strict=False)]
    sizes = [
        (width if cell_len(name) <= _LONGEST_NAME else 1e4, _NAME_HEIGHT)
        for name, width in zip(names, widths, strict=False)
    ]
    dots = axes.transData.transform([(point.x[0], point.y[0]) for point in points])
    # Names may stand out a little on the right, where nothing else is.
    places = place_names(dots, sizes, np.add(axes.bbox.size, (30, 0)), segments.reshape(-1, 4))
    for point, name, font, place in zip(points, names, fonts, places, strict=False):
        if place is not None:
            (x, y), colour = np.divide(place.at, axes.bbox.size), _marker(point.style)["color"]
            ink = _INK if point.kind == "front" else _QUIET
            ha, va = ("center", "left", "right")[place.side[0]], ("center", "bottom", "top")[place.side[1]]
            axes.text(x, y, name, transform=axes.transAxes, fontproperties=font, color=ink, ha=ha, va=va, zorder=6)
            if place.pointer:
                _point(axes, (point.x[0], point.y[0]), place.at, colour)
    return sorted(at for at, place in zip_longest(order, places) if place is None)


def _width(name: str, font: FontProperties) -> float:
    """In points. The reader's fonts draw what matplotlib's lacks, such as Chinese."""
    known = "".join(char if char.isascii() else "n" * cell_len(char) for char in name)
    return float(text_to_path.get_text_width_height_descent(known, font, ismath=False)[0])


def _point(axes: Axes, dot: tuple[float, float], name: tuple[float, float], colour: str) -> None:
    """A dotted line from a dot, in the data's units, to its name, in points. Solid lines are intervals."""
    ends = np.array([axes.transData.transform(dot), name]) / axes.bbox.size
    line = Line2D(
        *ends.T, transform=axes.transAxes, color=colour, linewidth=0.8, linestyle=(0, (1, 1.2)), clip_on=False
    )
    axes.add_artist(line)


def _draw_parts(figure: Figure, axes: Axes, plot: PartPlot) -> None:
    """A line for each scheme, with its name at its end."""
    figure.set_size_inches(3.5, 3)
    ends = []
    for at, (name, look, figures) in enumerate(plot.curves):
        marker = _marker(look)
        xs = np.arange(len(figures)) + 0.025 * (at - (len(plot.curves) - 1) / 2)  # so that bars do not coincide
        ys = [found[0] if found else math.nan for found in figures]
        axes.plot(xs, ys, gid=f"curve-{at}", label=name, markersize=4, linewidth=1.2, **marker)
        for x, (_, *interval) in ((x, found) for x, found in zip(xs, figures, strict=True) if found[1:]):
            axes.plot([x, x], interval, color=marker["color"], linewidth=0.8, alpha=0.6)
        ends.append(next((x, y) for x, y in zip(xs[::-1], ys[::-1], strict=True) if y > 0))
    values = [value for _, _, figures in plot.curves for found in figures for value in found if value > 0]
    _set_axis(axes, "y", Axis("KL, nats", log=True), values)
    axes.set(xlim=(-0.3, len(plot.parts) - 0.7), xlabel=plot.x_title)
    parts = list(map(_shortened, plot.parts))
    room = axes.bbox.width / (len(parts) - 0.4)
    slanted = max(_width(part, FontProperties(size=9)) for part in parts) > room - 4
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(range(len(parts)), parts, **slant)
    heights, left = spread(axes.transData.transform(ends)[:, 1], _NAME_HEIGHT + 1), axes.bbox.width + 10
    for (name, look, _), end, height in zip(plot.curves, ends, heights, strict=True):
        _point(axes, end, (left - 2, height), _marker(look)["color"])
        x, y = np.divide((left, height), axes.bbox.size)
        axes.text(x, y, _shortened(name), transform=axes.transAxes, size=_NAME_SIZE, va="center")


def _draw_layers(figure: Figure, axes: Axes, plot: LayerPlot) -> None:
    """A row of bars for each scheme, since lines of like errors would hide each other."""
    layers = [layer for _, errors in plot.curves for layer in errors if layer is not None] or [0]
    xs, rows = range(min(layers), max(layers) + 1), len(plot.curves)
    figure.set_size_inches(2.7, max(0.27, 0.9 / rows) * rows)

    def write(inches: float, y: float, words: str, colour: str = _INK) -> None:
        place = axes.get_yaxis_transform()
        axes.text(1 + inches / 2.7, y, words, transform=place, size=_NAME_SIZE, color=colour, ha="right", va="center")

    for at, (name, errors) in enumerate(plot.curves):
        floor, own = rows - 1 - at, {layer: error for layer, error in errors.items() if layer is not None}
        if own:
            low, high = min(own.values()), max(own.values())
            tops = [floor + 0.8 * own.get(layer, 0) / high for layer in xs]
            tip = f"{name} errs most in layer {max(own, key=own.__getitem__)}: {_percent(high)}"
            edges = np.arange(xs.start, xs.stop + 1) - 0.5
            axes.stairs(tops, edges, baseline=floor, fill=True, color=_BARS, gid=f"row-{at}", label=tip)
            write(0.55, floor + 0.4, _percent(low))
            write(1.1, floor + 0.4, _percent(high))
        if None in errors:
            write(1.65, floor + 0.4, _percent(errors[None]))
    titles = ["least", "most", *["other"] * any(None in errors for _, errors in plot.curves)]
    for column, title in enumerate(titles, 1):
        write(0.55 * column, rows + 0.1 * rows / figure.get_figheight(), title, _QUIET)
    axes.set(xlim=(xs.start - 0.5, xs.stop - 0.5), ylim=(0, rows), xlabel="layer")
    axes.set_xticks([x for x in MaxNLocator(6, integer=True).tick_values(xs.start, xs.stop) if x in xs])
    names = [_shortened(name) for name, _ in reversed(plot.curves)]
    axes.set_yticks(np.arange(rows) + 0.4, names, color=_INK, size=_NAME_SIZE)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)


def _percent(share: float) -> str:
    return f"{significant(100 * share, 2 if share < 0.1 else 3)}%"


def _shortened(name: str) -> str:
    """Without its middle if it is long: files' names differ at their ends."""
    name, half = xml_safe(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _set_axis(axes: Axes, name: str, wanted: Axis, values: Sequence[float]) -> None:
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_label_text(xml_safe(wanted.title) + " (log scale)" * wanted.log)
    if wanted.log:
        low, high = min(value for value in values if value > 0), max(values)
        margin = max((high / low) ** 0.06, wanted.margin)  # so that a small gap is not drawn wide
        low, high, decades = low / margin, high * margin, math.log10(high / low * margin**2)
        locator = LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1, 3) if decades < 4 else (1,), numticks=8)
        spaced = (locator if decades > 1 else MaxNLocator(7, steps=(1, 2, 5, 10))).tick_values(low, high)
        ticks = [tick for tick in spaced if low <= tick <= high]
        if 0 in values:  # the scale is linear below `low`, which gives 0 a strip of its own
            axes.set_yscale("symlog", linthresh=low, linscale=decades / 12)
            axes.axhline(low, color=_QUIET, linestyle=(0, (1, 4)), linewidth=0.8)
            ticks, low = [0, *ticks], -low / 2
        else:
            axes.set(**{f"{name}scale": "log"})
        axes.set(**{f"{name}ticks": ticks, f"{name}lim": (low, high)})
        axis.set_minor_locator(NullLocator())
    else:
        axes.set(**{f"{name}margin": 0.12})
        axes.autoscale_view()
    axis.set_major_formatter(wanted.ticks)
    axis.grid(name == "y")


def _name_in_legend(figure: Figure, names: Sequence[tuple[Artist, str]]) -> None:
    """A legend under the axes, where any number of names stay apart."""
    labels = [textwrap.fill(xml_safe(name), 60) for _, name in names]
    columns = max(int(17 * figure.get_figwidth() / (max(map(cell_len, labels)) + 6)), 1)  # 17 characters an inch
    figure.legend(
        [artist for artist, _ in names], labels, loc="upper left", bbox_to_anchor=(-0.06, -0.15), ncols=columns
    )


def _draw_heat(figure: Figure, axes: Axes, plot: HeatMap) -> None:
    known = {role.value: at for at, role in enumerate(Role)}
    roles = sorted(dict.fromkeys(one.role for one in plot.squares), key=lambda role: known.get(role, len(known)))
    values = [one.value for one in plot.squares if one.value > 0] or [1.0]
    low, high = max(min(values), max(values) / (plot.span or math.inf)), max(values)
    ends = (low, high) if low < high else (low / 2, high * 2)
    scale = ScalarMappable(norm := LogNorm(*ends), "YlOrRd")
    # A layer takes as many rows as it has parameters of one role.
    tops: dict[int | None, int] = {}
    depths, rows = Counter[tuple[int | None, str]](), 0
    for at, one in enumerate(sorted(plot.squares, key=lambda one: -1 if one.layer is None else one.layer)):
        x, y = roles.index(one.role), tops.setdefault(one.layer, rows) + depths[one.layer, one.role]
        depths[one.layer, one.role] += 1
        rows, heat = max(rows, y + 1), float(norm(max(one.value, ends[0])))
        box = Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=scale.cmap(heat), edgecolor=_PAPER, in_layout=False)
        axes.add_artist(box).set(gid=f"square-{at}", label=one.tip)
        ink = "#fefefe" if heat > 0.66 else "#111111"  # the squares are the same in a dark page
        axes.text(x, y, xml_safe(one.words), color=ink, ha="center", va="center", in_layout=False)
    widest = max((cell_len(words) for one in plot.squares for words in (one.role, one.words)), default=0)
    figure.set_size_inches(max(0.075 * widest, 0.9) * max(len(roles), 1), 0.22 * max(rows, 1))
    axes.set(xlim=(-0.5, max(len(roles), 1) - 0.5), ylim=(max(rows, 1) - 0.5, -0.5), ylabel="layer", frame_on=False)
    axes.set_xticks(range(len(roles)), roles)
    axes.set_yticks(list(tops.values()), ["other" if layer is None else str(layer) for layer in tops])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    inch_x, inch_y = 1 / figure.get_size_inches()
    ticks = [low * (high / low) ** (step / 4) for step in range(5)]
    place = axes.inset_axes((0, -0.3 * inch_y, 3.5 * inch_x, 0.12 * inch_y))
    figure.colorbar(
        scale, place, orientation="horizontal", ticks=ticks, format="%.2g", label=plot.unit
    ).minorticks_off()
