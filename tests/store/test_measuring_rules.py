"""Figures from two versions of the measuring rules, or from two dtypes of the weights, never meet."""

import json
from pathlib import Path

import pytest

import qbench
from leaderboard_files import build
from qbench.gates.judge import judge_cell
from qbench.report.content.document import Report
from qbench.store.results import RULES, load_results
from qbench.store.suite_schema import Gate
from sample_results import results_of, sample_results
from suite_files import write_fake_suite


def changed(results, **fields):
    return results.model_copy(update={"cells": [cell.model_copy(update=fields) for cell in results.cells]})


def test_a_file_from_before_the_field_opens_and_says_so():
    results = load_results(Path(__file__).parents[2] / "tests/store/results-v1.json")
    assert {cell.rules for cell in results.cells} == {1}
    assert any("earlier rules" in line for line in Report(results).cautions)


@pytest.mark.parametrize("metric", ["weight_bytes", "kl", "decode_speedup", "peak_memory_bytes"])
@pytest.mark.parametrize(("other", "words"), [({"rules": 1}, "rules"), ({"float_dtype": "bfloat16"}, "bfloat16")])
def test_the_same_figures_pass_only_under_the_same_conditions(metric, other, words):
    now, gates = changed(sample_results(), rules=RULES), [Gate(metric=metric, max_regression="50%")]
    baseline, cell = now.cells[:2]
    assert judge_cell(cell, baseline, gates, now, None).status == "passed"
    judged = judge_cell(cell, baseline, gates, changed(now, **other), None)
    assert (judged.status, words in judged.reason) == ("failed", True)


@pytest.mark.parametrize("other", [{"rules": 1}, {"float_dtype": "bfloat16"}])
def test_a_leaderboard_ranks_them_apart(tmp_path, other):
    now = changed(sample_results(), rules=RULES)
    rows = build(tmp_path, now, changed(now, **other))["rows"]
    groups = [
        {one.get("group") for row in rows if row["run"] == run for one in row["ranks"].values()} for run in (1, 2)
    ]
    assert len(rows) == 2 * len(now.cells)
    assert groups[0] & groups[1] <= {None} < groups[0] | {None}
    assert ("earlier rules" in (tmp_path / "site/leaderboard.md").read_text()) == ("rules" in other)


def test_a_report_of_mixed_cells_has_tables_for_each():
    cells = [cell for cell in changed(sample_results(), rules=RULES).cells if cell.model == "gpt2"]
    cells[1].rules = 1
    models = Report(results_of(cells)).models
    assert [{cell.rules for cell in model.cells} for model in models] == [{RULES}, {1}]


def test_a_run_records_them_and_refuses_an_older_baseline(project):
    suite = write_fake_suite(project, '[[gates]]\nmetric = "weight_bytes"\nmax_regression = "1%"\n')
    assert {cell.rules for cell in qbench.run(suite, out="main", first_baseline=True).cells} == {RULES}
    stored = json.loads(Path("main/results.json").read_text())
    for cell in stored["cells"]:
        del cell["rules"]
    Path("main/results.json").write_text(json.dumps(stored))
    assert "Rerun the baseline" in qbench.run(suite, baseline="main").cells[1].reason
