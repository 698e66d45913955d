import itertools
import math
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.report.content.document import build_report
from qbench.report.content.fronts import find_fronts
from qbench.report.content.plans import error_by_layer
from qbench.report.plots import front_plot, layer_plot
from qbench.report.views.page import render_html
from qbench.store.results import Cell, Metric
from qbench.store.samples import PlanRow
from sample_results import RECIPES, Shape, awkward_results, crowded_results, sample_cells, troubled_results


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


def assert_apart(boxes, plot):
    for left, top, right, bottom in boxes:
        assert 0 <= left < right <= plot.width
        assert 0 <= top < bottom <= plot.height
    for one, other in itertools.combinations(boxes, 2):
        across = min(one.right, other.right) - max(one.left, other.left)
        down = min(one.bottom, other.bottom) - max(one.top, other.top)
        assert min(across, down) < 1e-6


def test_points_and_intervals_sit_where_the_ticks_say():
    plot = size_plot([("baseline", 400e6, 0), ("a", 200e6, 0.01), ("b", 100e6, 0.1), ("c", 300e6, 1.0)])
    xs, ys = ({words: pixel for pixel, words in ticks} for ticks in (plot.x_ticks, plot.y_ticks))
    assert plot.x_title == "size, MB"
    expected = [("400", "0"), ("200", "0.01"), ("100", "0.1"), ("300", "1")]
    for marker, (x, y) in zip(plot.markers, expected, strict=True):
        assert marker.at == pytest.approx((xs[x], ys[y]))
    decade = ys["0.01"] - ys["0.1"]
    assert ys["0.1"] - ys["1"] == pytest.approx(decade)
    (((_, low), (_, high)),) = plot.markers[1].bars
    assert low - high == pytest.approx(decade * math.log10(4))
    assert [marker.kind for marker in plot.markers] == ["front", "front", "front", "beaten"]
    assert plot.front[::2] == [plot.markers[index].at for index in (2, 1, 0)]


def test_zero_lies_beyond_a_break_in_the_log_axis():
    plot = size_plot([("baseline", 4, 0), ("a", 2, 1e-9), ("b", 1, 0.1)])
    heights = [marker.at[1] for marker in plot.markers]
    assert plot.frame.bottom > heights[0] > plot.axis_break > heights[1] > heights[2]
    assert size_plot([("a", 2, 0.01), ("b", 1, 0.1)]).axis_break is None


def test_speeds_far_apart_get_a_log_axis():
    cells = sample_cells(RECIPES[:1])
    assert "log" not in front_plot(find_fronts(cells)[1]).x_title
    cells[1].metrics["decode_speedup"] = Metric(value=4, low=1, high=16)
    plot = front_plot(find_fronts(cells)[1])
    (left, _), (right, _) = plot.markers[1].bars[0]
    assert "log scale" in plot.x_title
    assert plot.markers[1].at[0] == pytest.approx((left + right) / 2)


def test_a_failed_cell_is_drawn_off_the_front():
    plot = front_plot(find_fronts(troubled_results().cells)[0])
    (failed,) = (marker for marker in plot.markers if marker.kind == "unranked")
    assert failed.label.text == "q4_k_m"
    assert failed.at not in plot.front


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.sampled_from([100, 101, 400]), st.sampled_from([0, 0.01, 0.0101, 0.5])),
        min_size=1,
        max_size=24,
    )
)
def test_labels_never_collide(drawn):
    names = [f"{index}{'w' * length}" for index, (length, _, _) in enumerate(drawn)]
    plot = size_plot([(name, size, kl) for name, (_, size, kl) in zip(names, drawn, strict=True)])
    assert [dict(plot.key).get(marker.label.text, marker.label.text) for marker in plot.markers] == names
    boxes = [marker.label.box for marker in plot.markers]
    assert_apart(boxes, plot)
    for box, marker in itertools.product(boxes, plot.markers):
        assert not (box.left - 4 < marker.at[0] < box.right + 4 and box.top - 4 < marker.at[1] < box.bottom + 4)


@pytest.mark.parametrize("wide", [False, True])
def test_labels_of_identical_curves_do_not_collide(wide):
    plot = layer_plot(crowded_results(schemes=30, shape=Shape()).cells, wide=wide)
    assert len(plot.series) == 30
    assert_apart([series.label.box for series in plot.series], plot)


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


def test_a_layer_kept_float_is_a_gap_in_the_curve():
    cells = sample_cells(RECIPES[:1], Shape(layers=5))
    assert layer_plot(cells[:1], wide=True) is None
    cells[1].plan = [row for row in cells[1].plan if row.layer != 2]
    assert [len(run) for run in layer_plot(cells, wide=True).series[0].runs] == [2, 2]


def test_the_svg_is_well_formed_and_names_stay_text():
    sources = re.findall(r'<svg class="plot".*?</svg>', render_html(build_report(awkward_results())), re.DOTALL)
    assert len(sources) == 4
    for source in sources:
        nodes = list(ElementTree.fromstring(source).iter())
        assert {node.tag for node in nodes} <= {"svg", "g", "title", "text", "path", "polyline", "circle"}
        titles = " ".join(node.text for node in nodes if node.tag == "title")
        assert all(name in titles for name in ("$x$", "<script>alert(1)</script>", "two\\nlines"))
