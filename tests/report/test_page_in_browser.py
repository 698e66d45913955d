"""report.html, in Chromium."""

import re
from pathlib import Path

import pytest

from leaderboard_files import chromium
from qbench.report.content.document import Report
from qbench.report.content.tables import Comparison
from qbench.report.views.page import render_html
from qbench.store.results import load_results
from sample_results import RECIPES, results_of, sample_cells, troubled_results

pytestmark = pytest.mark.slow

HIDDEN = "all => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.ariaLabel)"


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page()


def show(page, results, width=1265, scheme="light", plots=False):
    """The default width is 1280 less a scroll bar."""
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.set_content(render_html(Report(results), plots=plots))


def test_the_published_overviews_fit_whole_and_no_table_hides_a_column(page):
    show(page, load_results(Path(__file__).parents[2] / "results/published"))
    assert page.locator(".scroll").evaluate_all(HIDDEN) == []
    assert page.locator(".cards").count() == 3


def test_a_table_too_wide_for_a_laptop_is_split_and_loses_no_column(page):
    results = troubled_results()
    results.cells[1] = results.cells[1].model_copy(
        update={"activations": "fp8:per-token", "kv_cache": "q8_0", "dtype": "bfloat16", "head": "q8_0:effort=high"}
    )
    show(page, results)
    assert page.locator(".scroll").evaluate_all(HIDDEN) == []
    assert page.locator("#model-1 .cards").count() == 2
    titles = [column.title for column in Comparison(Report(results).models[0].cells).overview().columns]
    assert page.locator("#model-1 .cards thead th:not(:first-child)").all_text_contents() == titles


@pytest.mark.parametrize("width", [1280, 320])
def test_the_contents_lead_to_every_heading(page, width):
    show(page, troubled_results(), width)
    assert page.locator(".contents a").all_text_contents() == page.locator("h2").all_text_contents()
    targets = page.locator("nav a").evaluate_all("all => all.map((one) => [one.hash, one.textContent])")
    for target, words in targets:
        assert page.locator(target).text_content().strip().startswith(words)
    page.locator(targets[2][0]).evaluate("one => one.scrollIntoView()")
    bar = page.locator(".contents").bounding_box()
    assert max(bar["y"] + bar["height"], -1) <= page.locator(targets[2][0]).bounding_box()["y"] < 100
    assert page.evaluate("document.documentElement.scrollWidth") == width


def luminance(colour):
    """As WCAG 2 defines it."""
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_plots_follow_the_theme(page, scheme):
    def styles(selector, name):
        return set(page.locator(selector).evaluate_all(f"all => all.map((one) => getComputedStyle(one).{name})"))

    show(page, results_of(sample_cells(RECIPES[:3], batches=())), scheme=scheme, plots=True)
    (paper,) = styles("body", "backgroundColor")
    assert (luminance(paper) < 0.05) == (scheme == "dark")
    assert styles("svg > g > g:first-child > path", "fill") == {paper}
    for ink in styles("svg text", "fill") | styles("p, a, td, th, small, figcaption", "color"):
        darker, lighter = sorted([luminance(ink), luminance(paper)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, ink
