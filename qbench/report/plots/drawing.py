"""Draws plots with matplotlib. Importing it takes half a second, so this module is imported only to draw."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from rich.cells import cell_len

from qbench.report.plots.data import Axis, FrontPlot, HeatMap, LayerPlot, Plot
from qbench.report.text import xml_safe
from qbench_quantizers.planning.roles import Role

_INK, _QUIET, _FRONT = "#1b2330", "#5c6675", "#a9c7ee"
# Okabe and Ito's colours, which colour-blind readers can tell apart, less their yellow. With the markers, 77 pairs.
_COLOURS = ("#333333", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^DvP<d>*p"
_DASHES = ("-", "--", ":", "-.")
_KINDS = {"front": "on the Pareto front", "beaten": "off the front", "unranked": "did not pass"}
_STYLE = {
    **{"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42},  # names stay text, as they are written
    **{"font.size": 9, "legend.fontsize": 8, "legend.frameon": False, "lines.markersize": 5.5},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "grid.color": "#edf0f4"},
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


def draw(plot: Plot) -> Figure:
    """The figure is as large as its axes, and saving adds what lies around them. An artist with a gid has a tooltip."""
    figure = Figure(figsize=(4.2, 3))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_title(xml_safe(plot.title), pad=24)
    match plot:
        case FrontPlot():
            figure.set_figwidth(plot.width)
            _draw_front(figure, axes, plot)
        case LayerPlot():
            _draw_layers(figure, axes, plot)
        case HeatMap():
            _draw_heat(figure, axes, plot)
    return figure


def _marker(style: int, kind: str = "front") -> dict[str, Any]:
    colour, marker = _COLOURS[style % len(_COLOURS)], "x" if kind == "unranked" else _MARKERS[style % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": "white" if kind == "beaten" else colour}


def _draw_front(figure: Figure, axes: Axes, plot: FrontPlot) -> None:
    axes.plot(*zip(*plot.line, strict=True), color=_FRONT, linewidth=2)
    names = []
    for at, point in enumerate(plot.points):
        (x, *x_ends), (y, *y_ends) = point.x, point.y
        marker = _marker(point.style, point.kind)
        for xs, ys in ((x_ends, [y, y]), ([x, x], y_ends)):
            if xs and ys:
                axes.plot(xs, ys, color=marker["color"], linewidth=1, zorder=5)
        order = 4 if point.kind == "front" else 3
        (dot,) = axes.plot(x, y, linestyle="", zorder=order, gid=f"point-{at}", label=point.tip, **marker)
        names.append((dot, point.name))
    _set_axis(axes, "x", plot.x, [x for point in plot.points for x in point.x] + [x for x, _ in plot.line])
    _set_axis(axes, "y", plot.y, [y for point in plot.points for y in point.y] + [y for _, y in plot.line])
    kinds = {point.kind for point in plot.points}
    key = [Line2D([], [], linestyle="", label=_KINDS[kind], **_marker(0, kind)) for kind in _KINDS if kind in kinds]
    if any(point.x[1:] or point.y[1:] for point in plot.points):
        key.append(Line2D([], [], color=_INK, linewidth=1, label="95% interval"))
    axes.legend(handles=key, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0, handlelength=0.8)
    _name_in_legend(figure, names)


def _draw_layers(figure: Figure, axes: Axes, plot: LayerPlot) -> None:
    layers = sorted({layer for _, _, errors in plot.curves for layer in errors if layer is not None}) or [0]
    # A break after each layer that the next does not follow. Tensors outside the layers get a place on the left.
    xs = sorted({*layers, *(layer + 1 for layer in layers[:-1])})
    outside, names = layers[0] - max((layers[-1] - layers[0]) / 7, 1), []
    for at, (name, look, errors) in enumerate(plot.curves):
        ys = [100 * errors.get(layer, math.nan) for layer in (None, -1, *xs)]
        # Schemes with one format have one curve. Dashes let each be seen.
        repeats = sum(earlier.get(xs[-1]) == errors.get(xs[-1]) for _, _, earlier in plot.curves[:at])
        (curve,) = axes.plot([outside, outside, *xs], ys, gid=f"curve-{at}", label=name, **_marker(look))
        curve.set(markersize=3, linewidth=1.2, linestyle=_DASHES[repeats % len(_DASHES)])
        names.append((curve, name))
    ticks = {x: f"{x:g}" for x in MaxNLocator(6, integer=True).tick_values(xs[0], xs[-1] + 1) if x in xs}
    ticks |= {outside: "other"} if any(None in errors for _, _, errors in plot.curves) else {}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel("layer")
    percents = [100 * error for _, _, errors in plot.curves for error in errors.values()]
    _set_axis(axes, "y", Axis("relative error", log=True, ticks="{x:g}%"), percents)
    _name_in_legend(figure, names)


def _set_axis(axes: Axes, name: str, wanted: Axis, values: Sequence[float]) -> None:
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_label_text(xml_safe(wanted.title) + " (log scale)" * wanted.log)
    if wanted.log:
        low, high = min(value for value in values if value > 0), max(values)
        margin = max((high / low) ** 0.06, 1.4)  # at least a factor of two in all, so a small gap is not drawn wide
        low, high, decades = low / margin, high * margin, math.log10(high / low * margin**2)
        locator = LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1, 3) if decades < 4 else (1,), numticks=8)
        spaced = (locator if decades > 1 else MaxNLocator(5)).tick_values(low, high)
        ticks = [tick for tick in spaced if low <= tick <= high]
        if 0 in values:  # the scale is linear below `low`, which gives 0 a strip of its own
            axes.set_yscale("symlog", linthresh=low, linscale=decades / 12)
            axes.axhline(low, color=_QUIET, linestyle=(0, (1, 4)), linewidth=0.8)
            ticks, low = [0, *ticks], -low / 2
        else:
            axes.set(**{f"{name}scale": "log"})
        axes.set(**{f"{name}ticks": ticks, f"{name}lim": (low, high)})
        axis.set_minor_locator(NullLocator())
    elif wanted.from_zero and min(values) >= 0:
        axes.set_xlim(0, 1.06 * max(values) or 1)
    axis.set_major_formatter(wanted.ticks)
    axis.grid(name == "y")


def _name_in_legend(figure: Figure, names: Sequence[tuple[Artist, str]]) -> None:
    """Names go in a legend under the axes, where any number of them stay apart."""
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
        box = Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=scale.cmap(heat), edgecolor="white", in_layout=False)
        axes.add_artist(box).set(gid=f"square-{at}", label=one.tip)
        ink = "white" if heat > 0.66 else _INK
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
