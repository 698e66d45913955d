import io
import re
from functools import partial

import pytest
from rich.cells import cell_len
from rich.console import Console

from qbench.report.views.terminal import print_comparison, print_plan
from qbench.store.results import Cell, Results
from qbench.store.samples import PlanRow
from sample_results import (
    AWKWARD_NAMES,
    RECIPES,
    REMEDY,
    SMOL,
    Recipe,
    awkward_results,
    results_of,
    sample_cells,
    sample_plan,
    troubled_results,
)

print_everything = partial(print_comparison, verbose=True)


def printed(printer, subject, width=100, terminal=True):
    output = io.StringIO()
    printer(subject, Console(file=output, width=width, force_terminal=terminal, color_system=None, _environ={}))
    return output.getvalue()


def figures(output, scheme):
    """Everything on the scheme's rows, over all tables."""
    tables = output.partition("\nSummary")[0]
    return [word for line in tables.splitlines() if line.startswith(f"{scheme} ") for word in line.split()[1:]]


@pytest.mark.parametrize("width", [60, 80, 100, 160])
def test_every_width_fits_and_loses_no_figure(width):
    results = results_of(sample_cells(RECIPES, SMOL, batches=(1, 8)))
    output, unbounded = printed(print_everything, results, width), printed(print_everything, results, 1000)
    assert max(map(cell_len, output.splitlines())) <= width
    for recipe in RECIPES:
        assert figures(output, recipe.name) == figures(unbounded, recipe.name)
    assert f"{results.cells[2].value('bits_per_weight'):.2f}" in figures(output, "q4_k_m")
    assert f"{results.cells[2].value('decode_speedup@8'):.2f}x" in figures(output, "q4_k_m")


def test_a_split_keeps_a_score_beside_its_change():
    output = printed(print_everything, results_of(sample_cells(RECIPES)), 80)
    assert "Task arc_easy, continued" in output
    assert re.search(r"\nscheme +acc_norm +change 95% interval\n", output)


def test_a_name_wider_than_the_terminal_stays_whole():
    name = "very-long-" * 12
    output = printed(print_everything, results_of(sample_cells([Recipe(name)])), 80)
    assert "float32" in figures(output, name)
    assert "…" not in output


def test_a_pipe_gets_plain_whole_sentences_in_order():
    output = printed(print_everything, troubled_results(), 80, terminal=False)
    assert output.isascii()
    assert "\x1b" not in output
    assert output.count(REMEDY) == 1
    assert "torch reference (no compiled core)" in output
    assert output.index("q4_k_m (FAILED)") < output.index("\nNotes") < output.index("\nSummary")


def test_cells_on_different_kernel_paths_name_them():
    cells = sample_cells(RECIPES[:2], SMOL)
    cells[2].kernels["q5_0"] = "torch reference"
    output = printed(print_everything, results_of(cells), terminal=False)
    assert "reference" in figures(output, "q4_k_m")
    assert "reference" not in figures(output, "int8")
    assert "q5_0 ran on torch reference" in output


def test_names_are_neither_markup_nor_escapes():
    output = printed(print_everything, awkward_results())
    assert "\x1b" not in output
    for name in AWKWARD_NAMES:
        assert "\n" + name.replace("\n", "\\n").replace("\x1b", "\\x1b") + " " in output
    rows = [line for line in output.splitlines() if re.search(r"  float32  +\d", line)]
    assert len({cell_len(line.partition("float32")[0]) for line in rows}) == 1


def test_an_ascii_stream_gets_escapes():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    print_comparison(awkward_results(), Console(file=stream))
    assert rb"\u91cf\u5b50\u5316" in stream.buffer.getvalue()


def test_a_cell_with_no_figures_is_still_listed():
    cell = Cell(id="m::q", model="m", scheme="q", status="error", reason="killed")
    assert "\nq (ERROR)\n" in printed(print_everything, Results(suite="s", cells=[cell]))


def test_the_plan_has_a_line_for_each_parameter_and_totals():
    shared = {"role": "matmul", "dtype": "float32"}
    rows = [
        PlanRow(name="a", shape=[4, 256], numel=1024, format="q4_k", nbytes=576, reason="the mix", **shared),
        PlanRow(
            name="b", shape=[8, 64], numel=512, format="q5_0", requested="q4_k", nbytes=352, reason="64 wide", **shared
        ),
        PlanRow(name="[red]c", aliases=["d"], shape=[512], numel=512, nbytes=2048, reason="a norm", **shared),
    ]
    lines = [" ".join(line.split()) for line in printed(print_plan, rows).splitlines()]
    assert lines[1:4] == [
        "a 4x256 q4_k 576 the mix",
        "b 8x64 q5_0 352 64 wide",
        "[red]c 512 float32 2,048 a norm (also d)",
    ]
    assert "q5_0 1 25.0% 352 5.50" in lines
    assert "total 3 100% 2,976 11.62" in lines
    assert "2.98 kB, 11.62 bits per weight, coverage 75.0% of 2,048 parameters." in lines
    assert "1 tensor (25.0% of the parameters) fell back: 1 from q4_k to q5_0." in lines
    assert "no parameters" in printed(print_plan, [])


def test_a_narrow_terminal_numbers_the_reasons_and_a_pipe_does_not():
    rows = sample_plan(SMOL, RECIPES[1])
    narrow, piped = printed(print_plan, rows, 100), printed(print_plan, rows, 100, terminal=False)
    assert max(map(len, narrow.splitlines())) <= 100
    for row, short, whole in zip(rows, narrow.splitlines()[1:], piped.splitlines()[1:], strict=False):
        assert short.startswith(f"{row.name} ")
        assert f"\n{short.split()[-1]} {row.reason}" in narrow
        assert row.reason in whole
