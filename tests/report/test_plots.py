import itertools
import math
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from qbench.report.content.document import Report
from qbench.report.content.fronts import find_fronts
from qbench.report.content.plans import error_by_layer
from qbench.report.plots import drawing
from qbench.report.plots.data import HeatMap, Square, front_plot, layer_plot, model_plots, part_plots
from qbench.report.views.page import render_html
from qbench.store.results import Cell, Metric, load_results, save_results
from qbench.store.samples import PlanRow
from sample_results import RECIPES, Shape, awkward_results, crowded_results, results_of, sample_cells, troubled_results
from suite_files import FIDELITY, write_suite


def size_plot(points):
    """`points` holds a name, bytes and KL for each cell."""
    cells = [
        Cell(
            id=str(index),
            model="m",
            scheme=name,
            status="passed",
            metrics={"weight_bytes": Metric(value=size), "kl": Metric(value=kl, low=kl / 2, high=kl * 2)},
        )
        for index, (name, size, kl) in enumerate(points)
    ]
    return front_plot(find_fronts(cells)[0])


def drawn(plot):
    """The axes, and the artists that have a tooltip, by its first word."""
    axes = drawing.draw(plot).axes[0]
    return axes, {one.get_label().split()[0]: one for one in axes.get_children() if one.get_gid()}


def pixel(axes, dot):
    return tuple(axes.transData.transform(dot.get_xydata()[0]))


def written_names(axes):
    """Each name that stands beside its dot, with its box."""
    axes.figure.draw_without_rendering()
    return {text.get_text(): text.get_window_extent() for text in axes.texts}


def distance(box, point):
    return math.dist(point, np.clip(point, box.min, box.max))


def assert_each_name_tells_its_dot(plot):
    """A name is nearest its own dot, has a pointer from it, or is in the legend. Returns those beside their dots."""
    axes, dots = drawn(plot)
    boxes, places = written_names(axes), {name: pixel(axes, dot) for name, dot in dots.items()}
    legend = [text for one in axes.figure.legends for text in one.get_texts()]
    assert sorted([*boxes, *(text.get_text().replace("\n", "") for text in legend)]) == sorted(dots)
    every = [*(box.padded(-0.5) for box in boxes.values()), *(text.get_window_extent() for text in legend)]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(every, 2))
    dotted = [line for line in axes.lines if not line.get_clip_on()]
    pointers = [line.get_transform().transform(line.get_xydata()) for line in dotted]
    for name, box in boxes.items():
        others = [distance(box, place) for other, place in places.items() if other != name]
        assert min(others, default=9) > 3
        pointed = any(math.dist(start, places[name]) < 0.01 and distance(box, end) < 2 for start, end in pointers)
        assert pointed or distance(box, places[name]) + 2 < min(others, default=math.inf)
    assert len({(dot.get_color(), dot.get_marker()) for dot in dots.values()}) == len(dots)
    return set(boxes)


def test_points_and_intervals_sit_where_the_ticks_say():
    axes, dots = drawn(size_plot([("baseline", 400e6, 0), ("a", 200e6, 0.01), ("b", 100e6, 0.1), ("c", 300e6, 1.0)]))
    assert axes.get_xlabel() == "size, MB (log scale)"
    xs = {tick.get_text(): axes.transData.transform(tick.get_position())[0] for tick in axes.get_xticklabels()}
    ys = {tick.get_text(): axes.transData.transform(tick.get_position())[1] for tick in axes.get_yticklabels()}
    expected = {"baseline": ("400", "0"), "a": ("200", "0.01"), "b": ("100", "0.1"), "c": ("300", "1")}
    for name, (x, y) in expected.items():
        assert pixel(axes, dots[name]) == pytest.approx((xs[x], ys[y]))
    assert ys["1"] - ys["0.1"] == pytest.approx(ys["0.1"] - ys["0.01"])
    lines = [line.get_xydata().tolist() for line in axes.lines]
    assert [[200, 0.005], [200, 0.02]] in lines
    assert [[100, 0.1], [200, 0.1], [200, 0.01], [400, 0.01], [400, 0]] in lines
    assert [name for name, dot in dots.items() if dot.get_markerfacecolor() == "#ffffff"] == ["c"]


def test_zero_lies_beyond_a_break_in_the_log_axis():
    plot = size_plot([("baseline", 4, 0), ("a", 2, 1e-9), ("b", 1, 0.1)])
    axes, dots = drawn(plot)
    zero, small, large = (pixel(axes, dots[name])[1] for name in ("baseline", "a", "b"))
    axis_break = axes.transData.transform((0, axes.lines[-1].get_ydata()[0]))[1]
    assert 0 < zero < axis_break - 10 < axis_break < small < large < axes.bbox.height
    assert "a strip of its own" in plot.caption
    assert drawn(size_plot([("a", 2, 0.01), ("b", 1, 0.1)]))[0].get_yscale() == "log"


@pytest.mark.parametrize("largest", [0.01, 0.02, 0.09, 3, 1e9])
def test_a_log_axis_has_a_few_ticks_whatever_it_spans(largest):
    assert 2 <= len(drawn(size_plot([("a", 2, 0.01), ("b", 1, largest)]))[0].get_yticks()) <= 9


def test_speeds_far_apart_get_a_log_axis():
    cells = sample_cells(RECIPES[:1])
    assert "log" not in drawn(front_plot(find_fronts(cells)[1]))[0].get_xlabel()
    cells[1].metrics["decode_speedup"] = Metric(value=4, low=1, high=16)
    axes, dots = drawn(front_plot(find_fronts(cells)[1]))
    assert "log scale" in axes.get_xlabel()
    assert pixel(axes, dots["int8"])[0] == pytest.approx(axes.transData.transform([(1, 1), (16, 1)])[:, 0].mean())


def test_a_failed_cell_is_drawn_off_the_front():
    plot = front_plot(find_fronts(troubled_results().cells)[0])
    ((name, failed),) = ((name, dot) for name, dot in drawn(plot)[1].items() if dot.get_marker() == "x")
    assert name == "q4_k_m"
    assert tuple(failed.get_xydata()[0]) not in plot.line


def test_a_scheme_looks_the_same_in_each_plot():
    cells = troubled_results().cells
    looks = {drawn(front_plot(front))[1]["mxfp4"].get_color() for front in find_fronts(cells)}
    assert len(looks) == 1


@pytest.mark.parametrize("lengths", [[1], [3] * 24, [1, 40, 200, 7]])
def test_names_never_collide(lengths):
    names = [f"{index}{'w' * length}" for index, length in enumerate(lengths)]
    assert_each_name_tells_its_dot(size_plot([(name, 100, 0.01) for name in names]))


@pytest.mark.parametrize("seed", range(4))
def test_among_many_close_schemes_the_leaders_are_named_at_their_dots(seed):
    random = np.random.default_rng(seed)
    points = [
        (f"Q{n}_K_M", size, 5e7 / size**4 * random.lognormal(0, 0.4))
        for n, size in enumerate(random.uniform(88, 145, 22))
    ]
    plot = size_plot([("baseline", 538, 0), *points])
    assert {point.name for point in plot.points if point.kind == "front"} <= assert_each_name_tells_its_dot(plot)


def test_the_published_leaders_are_apart_and_every_scheme_is_named():
    for model in Report(load_results(Path(__file__).parents[2] / "results/published")).models:
        plot = front_plot(model.fronts[0])
        assert len(assert_each_name_tells_its_dot(plot)) == 14
        assert re.search(r"The baseline, at [\d.]+ [MG]B and KL 0, is left out", plot.caption)
        axes, dots = drawn(plot)
        leaders = [pixel(axes, dots[point.name]) for point in plot.points if point.kind == "front"]
        assert min(itertools.starmap(math.dist, itertools.combinations(leaders, 2))) > 8


def test_the_start_that_files_share_is_said_once():
    plot = size_plot([("baseline", 9, 0), ("Llama-3.2-1B-Q4_0", 2, 0.1), ("Llama-3.2-1B-Q4_K_M", 3, 0.05)])
    assert [point.name for point in plot.points] == ["Q4_0", "Q4_K_M", "baseline"]
    assert 'without "Llama-3.2-1B-"' in plot.caption
    assert [point.name for point in size_plot([("int8-a", 2, 0.1), ("int8-b", 3, 0.05)]).points] == ["int8-a", "int8-b"]


def test_identical_errors_by_layer_have_a_row_each():
    cells = crowded_results(schemes=30, shape=Shape()).cells
    axes, rows = drawn(layer_plot(cells))
    assert len(rows) == 30
    axes.figure.draw_without_rendering()
    for tick in axes.get_yticklabels():
        (row,) = (row for name, row in rows.items() if name.endswith(tick.get_text()))
        assert row.get_data().baseline < tick.get_position()[1] < row.get_data().values.max()
    boxes = [one.get_window_extent() for one in (*rows.values(), *axes.get_yticklabels(), *axes.texts)]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def with_parts(name, size, parts):
    figures = {f"kl[{part}]": Metric(value=kl, low=kl / 2, high=kl * 2) for part, kl in parts.items()}
    figures |= {"kl": Metric(value=max(parts.values())), "weight_bytes": Metric(value=size)}
    return Cell(id=name, model="m", scheme=name, status="passed", metrics=figures)


def test_categories_go_from_the_worst_and_positions_in_order():
    cells = [
        with_parts("baseline", 9, {"$x$": 0, "<b>": 0, "128:512": 0, "0:128": 0}),
        with_parts("a", 2, {"$x$": 0.1, "<b>": 0.4, "128:512": 0.3, "2048:8192": 0.2, "0:128": 0.1}),
        with_parts("b", 3, {"$x$": 0.1, "<b>": 0.2, "128:512": 0.2, "0:128": 0.05}),
    ]
    categories, positions = part_plots(cells, find_fronts(cells))
    for plot, expected in (
        (categories, {"a": {"<b>": 0.4, "$x$": 0.1}, "b": {"<b>": 0.2, "$x$": 0.1}}),
        (positions, {"a": {"0:128": 0.1, "128:512": 0.3, "2048:8192": 0.2}, "b": {"0:128": 0.05, "128:512": 0.2}}),
    ):
        axes, curves = drawn(plot)
        ticks = [tick.get_text() for tick in axes.get_xticklabels()]
        assert ticks == list(expected["a"])
        found = {name: {ticks[round(x)]: y for x, y in one.get_xydata() if y > 0} for name, one in curves.items()}
        assert found == expected
        first, second = written_names(axes).values()
        assert not first.overlaps(second)
    assert b">&lt;b&gt;</text>" in drawing.render(categories, "svg")
    assert part_plots(cells[:1], []) == []


def test_a_plot_of_many_schemes_and_categories_keeps_both_ends_of_the_front_and_says_what_it_omits():
    cells = [with_parts(f"s{n}", n, {f"c{at}": at / n for at in range(1, 16)}) for n in range(1, 21)]
    (plot,) = part_plots(cells, find_fronts(cells))
    assert ([name for name, _, _ in plot.curves][::7], plot.parts) == (
        ["s1", "s20"],
        [f"c{n}" for n in range(15, 3, -1)],
    )
    assert "3 more" in plot.caption
    assert "8 of 20 schemes" in plot.caption


_NUMBERS = st.sampled_from([0, 1, 5e-324, 1e308]) | st.floats(-1e300, 1e300) | st.floats(0, 2)
_METRICS = st.builds(Metric, value=_NUMBERS, low=st.none() | _NUMBERS, high=st.none() | _NUMBERS)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.lists(
        st.fixed_dictionaries(dict.fromkeys(["kl", "weight_bytes", "decode_tps"], _METRICS)), min_size=1, max_size=3
    )
)
def test_any_figures_can_be_drawn(found):
    cells = [Cell(id=str(n), model="m", scheme=str(n), status="passed", metrics=own) for n, own in enumerate(found)]
    for front in find_fronts(cells):
        source = drawing.render(front_plot(front), "svg").decode()
        assert source.count("<title>") == len(cells)
        assert not re.search(r"\b(nan|inf)\b", source)


def test_a_layer_pools_its_packed_tensors():
    def row(layer, error, weight, stored="int8"):
        shared = {
            "name": "w",
            "shape": [1],
            "numel": 1,
            "role": "matmul",
            "dtype": "float32",
            "nbytes": 1,
            "reason": "",
        }
        return PlanRow(layer=layer, format=stored, squared_error=error, squared_weight=weight, **shared)

    rows = [row(0, 1, 100), row(0, 3, 300), row(0, 0, 1e6, None), row(1, 0, 0), row(None, 1, 4)]
    assert error_by_layer(rows) == pytest.approx({0: 0.1, None: 0.5})


def test_a_layer_kept_float_has_no_bar_and_the_others_are_in_proportion():
    cells = sample_cells(RECIPES[:1], Shape(layers=5))
    assert layer_plot(cells[:1]) is None
    cells[1].plan = [row for row in cells[1].plan if row.layer != 2]
    axes, rows = drawn(layer_plot(cells))
    tops, edges, floor = rows["int8"].get_data()
    errors = np.array([error_by_layer(cells[1].plan).get(layer, 0) for layer in range(5)])
    assert (list(edges + 0.5), errors[2]) == ([0, 1, 2, 3, 4, 5], 0)
    assert (tops - floor) / (tops - floor).max() == pytest.approx(errors / errors.max())
    assert float(axes.texts[1].get_text().rstrip("%")) == pytest.approx(100 * errors.max(), rel=0.05)


def test_a_heat_map_has_a_square_for_each_parameter_and_is_darker_where_it_is_larger():
    places = [(1, "ffn_up", 1e-9), (0, "ffn_up", 0.01), (0, "ffn_up", 0), (0, "attn_q", 0.1), (None, "head", 1)]
    squares = [Square(*place, "words", f"p{n}") for n, place in enumerate(places)]
    axes, boxes = drawn(HeatMap("title", "", squares, "nats", span=1000))
    columns = {tick.get_position()[0]: tick.get_text() for tick in axes.get_xticklabels()}
    rows = {tick.get_position()[1]: tick.get_text() for tick in axes.get_yticklabels()}
    found = [(rows.get(y), columns[x]) for x, y in (boxes[one.tip].get_center().round() for one in squares)]
    assert found == [("1", "ffn_up"), ("0", "ffn_up"), (None, "ffn_up"), ("0", "attn_q"), ("other", "head")]
    light = [sum(boxes[one.tip].get_facecolor()) for one in squares]
    assert light[0] == light[2] > light[1] > light[3] > light[4]


@pytest.mark.parametrize("values", [[], [0], [2, 2]])
def test_a_heat_map_of_nothing_or_of_equal_values_is_drawn(values):
    squares = [Square(0, "ffn_up", value, "$\\x$", "<b>") for value in values]
    assert drawing.render(HeatMap("title", "", squares, "nats"), "svg").count(b"<title>&lt;b&gt;") == len(values)


def test_the_svg_is_well_formed_and_names_stay_text():
    page = render_html(Report(awkward_results()))
    sources = re.findall(r"<svg .*?</svg>", page, re.DOTALL)
    assert len(sources) == 3
    for source in sources:
        root = ElementTree.fromstring(source)
        tags = {node.tag.partition("}")[2] for node in root.iter()}
        assert tags <= {"svg", "defs", "style", "clipPath", "rect", "g", "use", "path", "text", "title"}
        titles, texts = ([node.text for node in root.iterfind(f".//{{*}}{tag}")] for tag in ("title", "text"))
        for name in ("$x$", "<script>alert(1)</script>", "two\\nlines", "_x_ `y` &amp; ~~z~~ \\", "量子化"):
            assert name in texts
            assert name in " ".join(titles)
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("kind", ["png", "pdf", "svg"])
def test_the_same_plot_gives_the_same_bytes_whatever_the_users_settings(kind):
    plot = size_plot([("a", 2, 0.01)])
    first = drawing.render(plot, kind)
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert drawing.render(plot, kind) == first
        assert matplotlib.rcParams["text.usetex"]


def test_figures_are_written_on_request_and_no_two_share_a_name(tmp_path, cli):
    shapes = [Shape(name) for name in ("../a b", "A/B")]
    cells = [cell for shape in shapes for cell in sample_cells(RECIPES[:1], shape, batches=())]
    save_results(results_of(cells), tmp_path)
    assert cli("report", tmp_path, "--figures", "png").code == 0
    names = {f"a-b-{title}{n}.png" for title in ("kl-against-size", "weight-error-by-layer") for n in ("", "-2")}
    assert {path.name for path in (tmp_path / "figures").iterdir()} == names
    assert np.asarray(Image.open(tmp_path / "figures/a-b-kl-against-size.png")).std() > 10
    assert cli("report", tmp_path, "--figures", "gif").code == 4


def test_a_cache_that_cannot_be_written_stops_no_plot(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "file/cache"))
    assert "<svg" in render_html(Report(results_of(sample_cells(RECIPES[:1], batches=(), windows=0))))


@pytest.mark.slow
def test_a_run_draws_each_plot_once_and_a_cached_run_does_not_import_matplotlib(project, cli, monkeypatch):
    titles, draw = [], drawing.draw
    monkeypatch.setattr("qbench.report.views.page.model_plots", model_plots)  # which `project` leaves out
    monkeypatch.setattr(drawing, "draw", lambda plot: titles.append(plot.title) or draw(plot))
    assert cli("run", write_suite(project, FIDELITY, schemes=["int8", "fp8"])).code == 0
    assert titles == ["KL against size", "Weight error by layer"]
    plots = re.findall(r"<svg .*?</svg>", Path("results/suite/report.html").read_text(), re.DOTALL)
    assert len(plots) == 2
    script = "import sys, qbench; qbench.run('suite.toml', out='again'); assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert all(plot in Path("again/report.html").read_text() for plot in plots)
