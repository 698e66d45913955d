"""The files, read back with independent parsers."""

import csv
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from qbench.report import text
from qbench.report.content.document import Report
from qbench.report.files import write_reports
from qbench.report.plots.data import model_plots
from qbench.report.views.markdown import escape, render_markdown
from qbench.report.views.page import render_html
from qbench.report.views.spreadsheet import render_csv
from qbench.store.results import Cell, Metric, Results, load_results, save_results
from sample_results import AWKWARD_NAMES, RECIPES, REMEDY, awkward_results, results_of, sample_cells, troubled_results

SHOWN_NAMES = [name.replace("\n", "\\n").replace("\x1b", "\\x1b") for name in AWKWARD_NAMES]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text, self.tables, self.in_field = set(), [], "", [], False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self.in_field = True

    def handle_endtag(self, tag):
        self.in_field &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_field:
            self.tables[-1][-1][-1] += data

    def field(self, row, column):
        """From the last table that has the column, which is the one with full detail."""
        header, *rows = next(table for table in reversed(self.tables) if column in table[0])
        return next(own for own in rows if own[0].startswith(row))[header.index(column)].strip()


@pytest.fixture(params=["md", "html"])
def read(request):
    def read(results):
        report = Report(results)
        return Page(
            MARKDOWN.render(render_markdown(report)) if request.param == "md" else render_html(report, plots=False)
        )

    return read


def csv_rows(results):
    return list(csv.DictReader(render_csv(results).splitlines()))


def test_reports_replace_their_own_kind_and_no_file_of_the_users(tmp_path, cli):
    save_results(results_of(sample_cells(RECIPES[:1])), tmp_path)
    copied = (tmp_path / "results.json").rename(tmp_path / "main.json")
    assert [cli("report", copied).code for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"main.json", "results.csv", "report.md", "report.html"}
    (tmp_path / "report.md").write_text("# My thesis")
    refused = cli("report", copied)
    assert (refused.code, "report.md: qbench did not write" in refused.output) == (4, True)
    assert (tmp_path / "report.md").read_text() == "# My thesis"


def test_reports_from_the_stored_file_are_the_same_and_need_no_torch(tmp_path):
    results = troubled_results()
    save_results(results, tmp_path)
    script = (
        "import sys, pathlib, qbench.report.views.terminal, qbench.report.files as f, qbench.store.results as r;"
        "folder = pathlib.Path(sys.argv[1]); f.write_reports(r.load_results(folder), folder);"
        "assert not {'torch', 'transformers', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    direct = write_reports(results, tmp_path / "direct")  # which leaves the plots in the cache
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    for path in direct:
        assert path.read_bytes() == (tmp_path / path.name).read_bytes()


def test_a_minimal_results_file_renders(tmp_path, read):
    cell = {"id": "gpt2::int8", "model": "gpt2", "scheme": "int8", "status": "passed"}
    cell["metrics"] = {"kl": {"value": 0.25, "low": 0.2, "high": 0.3}}
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 1, "suite": "llm", "cells": [cell]}))
    assert read(load_results(tmp_path)).field("int8", "KL") == "0.250 [0.200, 0.300]"
    assert "hold no cells" in read(Results(suite="empty", cells=[])).text


def test_figures_land_under_their_titles(read):
    cells = sample_cells(RECIPES[:1], batches=(1, 8))
    cells[1].checkpoint_bytes = 400_000_000
    cells[1].metrics |= {
        "weight_bytes": Metric(value=123_456_789),
        "top1_agreement": Metric(value=0.9612, low=0.95, high=0.97),
        "arc_easy.acc_norm.delta": Metric(value=-0.012, low=-0.03, high=0.004),
        "decode_speedup@8": Metric(value=1.234, reason="no interval: too few rounds"),
        "energy_joules": Metric(value=12.34),
    }
    page = read(results_of(cells))
    assert page.field("int8", "size") == "123.5 MB"
    assert page.field("int8", "of checkpoint") == "30.9%"
    assert page.field("int8", "head") == "float32"
    assert page.field("int8", "top-1 agreement") == "96.1% [95.0%, 97.0%]"
    assert page.field("int8", "acc_norm change") == "-0.012 [-0.030, +0.004]"
    assert page.field("int8", "decode speed-up").replace(" ", "") == "1.23x(2)"
    assert "(2) no interval: too few rounds." in page.text
    assert page.field("int8", "kernel") == "fused avx512"
    assert page.field("int8", "energy_joules") == "12.3"
    for words in ("Runs in float32", "torch: 2.13.0", "context: 512", "batch 8"):
        assert words in page.text


def test_trouble_is_shown_and_each_remedy_once(read):
    page = read(troubled_results())
    assert page.text.index("no compiled core") < page.text.index("Pareto front")
    for words in (REMEDY, "killed for memory", "above the gate's 0.05", "fewer tokens than", "gpt2::int8"):
        assert page.text.count(words) == 1
    assert page.field("fp8", "KL").startswith("n/a")
    assert all("failed" in table[3][0].lower() for table in page.tables)


def test_a_missing_figure_shows_its_reason(read):
    cells = sample_cells(RECIPES[:1])
    cells[1].metrics["kl"] = Metric(value=None, reason="the logits held NaN")
    page = read(results_of(cells))
    assert page.field("int8", "KL").replace(" ", "") == "n/a(1)"
    assert "(1) the logits held NaN." in page.text


def test_a_task_with_dots_in_its_name_and_only_flips_stored(read):
    cells = sample_cells(RECIPES[:1], tasks=("quiz.v1.2",))
    for cell in cells:
        cell.metrics["far.away.flips"] = Metric(value=None, reason=REMEDY)
    page = read(results_of(cells))
    assert "Task quiz.v1.2" in page.text
    assert f"far.away: {REMEDY}" in page.text


def test_names_stay_text(read):
    page = read(awkward_results())
    assert page.tags <= read(troubled_results()).tags
    assert not page.tags & {"script", "img", "em", "code", "s", "i", "u"}
    assert [row[0] for row in page.tables[0]] == ["scheme", "baseline", *SHOWN_NAMES]
    assert all(len(row) == len(table[0]) for table in page.tables for row in table)
    assert "</title><b>" in page.text
    assert "1. <b>" in page.text
    assert "\x1b" not in page.text


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("ab1 _*`\\|<>&;#[]()!~$:/.-é", min_size=1, max_size=12))
def test_markdown_escaping_round_trips_in_a_table(name):
    page = Page(MARKDOWN.render(f"| x | y |\n|---|---|\n| {escape(name)} | z |"))
    assert page.tables[0][1] == [name.strip(), "z"]
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}


def test_markdown_keeps_plain_names_readable_and_blocks_mathematics():
    assert escape("gpt2::q4_k_m") == "gpt2::q4_k_m"
    assert escape("$x$") == r"\$x\$"


def test_the_page_asks_for_nothing_outside_itself():
    source = render_html(Report(awkward_results()))
    addresses = [value for key, value in Page(source).attributes if key in ("src", "href", "xlink:href", "srcset")]
    assert addresses
    assert all(address.startswith(("#", "data:")) for address in addresses)
    assert "url(" not in source.replace("url(#", "")
    assert "@import" not in source


def test_csv_holds_every_figure_exactly():
    results = troubled_results()
    rows = csv_rows(results)
    assert [row["id"] for row in rows] == [cell.id for cell in results.cells] + results.pending
    assert rows[-1]["status"] == "pending"
    for cell, row in zip(results.cells, rows, strict=False):
        for key, metric in cell.metrics.items():
            for column, value in ((key, metric.value), (f"{key}.low", metric.low), (f"{key}.high", metric.high)):
                assert (float(row[column]) if row.get(column) else None) == value
    assert rows[4]["builtin_cloze.acc.delta"].startswith("-0.")
    assert (rows[3]["kl"], rows[3]["reason"]) == ("", "killed for memory")
    assert REMEDY in rows[0]["missing"]
    assert rows[2]["fallback_tensors"] == "181"


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a,"\n=1'])
def test_csv_text_is_never_a_formula(name):
    metrics = {name: Metric(value=1)}
    cell = Cell(id=name, model=name, scheme=name, status="error", reason=name, notices=[name], metrics=metrics)
    header, row = csv.reader(render_csv(Results(suite="s", cells=[cell])).splitlines())
    assert not any(field.lstrip().startswith(tuple("=+-@")) for field in header + row)
    assert row[1].removeprefix("'") == name.encode("unicode_escape").decode()


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (text.significant, 0.0011712, "0.00117"),
        (text.significant, 0.09996, "0.100"),
        (text.significant, 3.2e-9, "3.20e-9"),
        (text.significant, 1234.4, "1234"),
        (text.percent, 0.99999, ">99.9%"),
        (text.percent, 1e-6, "<0.1%"),
        (text.change, -0.00004, "-4e-5"),
        (text.change, -0.0, "0"),
        (text.score, 3e40, "3.00e40"),
        (text.size, 999, "999 B"),
        (text.size, 4_920_000_000, "4.92 GB"),
    ],
)
def test_rounding_keeps_what_matters(show, value, expected):
    assert show(value) == expected


_NUMBERS = st.sampled_from([0, 1]) | st.floats(-1e300, 1e300) | st.floats(0, 2)
_KEYS = ["kl", "weight_bytes", "weight_mse", "decode_speedup", "decode_tps", "ttft_ms@4", "t.acc", "t.acc.delta", "x"]
_METRICS = st.builds(Metric, value=st.none() | _NUMBERS, low=st.none() | _NUMBERS, high=st.none() | _NUMBERS)
_CELLS = st.tuples(
    st.sampled_from(["baseline", "a", "b", ""]),
    st.sampled_from(["passed", "passed", "failed"]),
    st.fixed_dictionaries({}, optional=dict.fromkeys(_KEYS, _METRICS)),
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(_CELLS, min_size=1, max_size=4))
def test_any_valid_results_render(drawn):
    cells = [Cell(id=name, model="m", scheme=name, status=status, metrics=found) for name, status, found in drawn]
    report = Report(Results(suite="s", cells=cells))
    html = Page(render_html(report, plots=False))
    assert all(plot.title for model in report.models for plot in model_plots(model.cells, model.fronts))
    assert all(
        len(table) == len(cells) + 1 for table in html.tables + Page(MARKDOWN.render(render_markdown(report))).tables
    )


def test_a_cell_that_is_kept_and_still_to_run_counts_once():
    cells = sample_cells(RECIPES[:1])
    results = results_of(cells, pending=[cells[1].id])
    assert Report(results).outcome == "Of 2 cells, 1 passed and 1 not yet run."
    assert [row["id"] for row in csv_rows(results)] == [cell.id for cell in cells]


def test_passing_with_no_gate_says_that_nothing_was_checked():
    assert "no limit was checked" in Report(results_of(sample_cells(RECIPES[:1]))).outcome
