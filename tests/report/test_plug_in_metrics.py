"""A plug-in measurement's metrics, read from results.json where the plug-in is not installed."""

import csv
import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from qbench.stats import metrics, plug_ins, table
from qbench.stats.spec import Detail, MetricSpec, Place, WindowMean
from qbench.store.cache import Cache
from qbench.store.results import save_results
from qbench.store.suite_schema import Gate
from qbench.suite.gates import check_gate
from qbench.suite.load import load_suite
from qbench_kernels.errors import QbenchError
from sample_results import RECIPES, results_of, sample_cells
from suite_files import write_suite

SPECS = [
    MetricSpec("entropy", "lower", "window", "mean entropy", ".4f", "nats"),
    MetricSpec("sure", "higher", "item", "sure answers", "percent"),
    MetricSpec("cache_bytes", "lower", "single", number_format="size"),
]
POSITIONS = [100] * 15 + [50]
FLOATS = np.linspace(1, 5, 16)  # the windows differ far more than the cells do
SHIFT = 0.02 + 0.004 * np.cos(np.arange(16))
SURE = np.arange(200) % 2


def store(folder, gates=(), shift=SHIFT, fingerprint="text"):
    cells = sample_cells(RECIPES[:1], tasks=(), batches=())
    for cell, entropy, size in zip(cells, (FLOATS, FLOATS + shift), (2e6, 5e5), strict=True):
        values = {"entropy": entropy, "sure": SURE, "cache_bytes": size}
        cell.samples.tasks["probe"] = plug_ins.as_samples(SPECS, values, fingerprint, POSITIONS)
        cell.metrics |= metrics.task_metrics("probe", cell.samples.tasks["probe"], cells[0].samples.tasks["probe"])
    suite = {"models": [{"name": "tiny", "path": "./tiny"}], "schemes": ["int8"], "gates": list(gates)}
    save_results(results_of(cells, resolved_suite=suite), folder)
    return cells[1]


def test_the_change_has_a_paired_interval_and_windows_count_by_their_length(tmp_path):
    found = store(tmp_path).metrics
    assert [name for name in found if "." in name] == plug_ins.metric_names("probe", SPECS)
    assert found["probe.entropy"].value == pytest.approx(np.average(FLOATS + SHIFT, weights=POSITIONS))
    change, paired = found["probe.entropy.delta"], stats.ttest_rel(FLOATS + SHIFT, FLOATS).confidence_interval()
    assert (change.low, change.high) == pytest.approx(paired, abs=3e-4)
    assert (found["probe.cache_bytes.delta"].value, found["probe.cache_bytes.recovery"].value) == (-1.5e6, 4)


def test_every_report_shows_them_as_they_were_declared(tmp_path, cli):
    cell = store(tmp_path)
    level, change = (f"{np.average(values, weights=POSITIONS):.4f}" for values in (FLOATS + SHIFT, SHIFT))
    printed = cli("report", tmp_path, "-v").output
    for text in (printed, *((tmp_path / name).read_text() for name in ("report.md", "report.html"))):
        for words in ("Measurement probe", "(nats)", level, f"+{change}", "50.0%", "500.0 kB", "-1.50 MB"):
            assert words in text
        assert f"probe mean entropy: Worse than the baseline with int8 (+{change})" in text
    row = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))[1]
    assert float(row["probe.entropy.delta.low"]) == cell.metrics["probe.entropy.delta"].low
    assert cli("leaderboard", tmp_path, "--out", tmp_path / "site").code == 0
    ranks = {
        row["scheme"]: row["ranks"] for row in json.loads((tmp_path / "site/leaderboard.json").read_text())["rows"]
    }
    assert [ranks["int8"][f"probe.{spec.name}"]["rank"] for spec in SPECS] == [2, 1, 1]


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        ({"metric": "probe.entropy.delta", "max": 0.03}, "PASSED"),
        ({"metric": "probe.entropy.delta", "max": 0.01}, "FAILED"),
        ({"metric": "probe.entropy.delta", "max": 0.0205}, "raise the measurement's number of windows"),
        ({"metric": "probe.sure", "min": 0.49}, "inconclusive on 200 items"),
        ({"metric": "probe.cache_bytes", "max": 6e5}, "PASSED"),
    ],
)
def test_gates_judge_them(tmp_path, cli, gate, words):
    store(tmp_path, [gate])
    judged = cli("gate", tmp_path)
    assert words in judged.output
    assert (judged.code == 0) == (words == "PASSED")


def test_a_regression_is_paired_with_the_earlier_run_and_only_on_the_same_inputs(tmp_path, cli):
    gates = [{"metric": "probe.entropy", "max_regression": 0.01}]
    store(tmp_path / "before", gates)
    store(tmp_path / "worse", gates, 2 * SHIFT)
    store(tmp_path / "other", gates, fingerprint="another text")
    assert "FAILED" in cli("gate", tmp_path / "worse", "--baseline", tmp_path / "before").output
    assert cli("gate", tmp_path / "before", "--baseline", tmp_path / "worse").code == 0
    assert "differ in data" in cli("gate", tmp_path / "other", "--baseline", tmp_path / "before").output


def test_a_value_that_is_not_finite_passes_no_gate(tmp_path, cli):
    store(tmp_path, [{"metric": "probe.entropy", "max": 100}], SHIFT * np.nan)
    judged = cli("gate", tmp_path)
    assert (judged.code, "not finite" in judged.output) == (1, True)


def test_a_suites_gate_may_name_them_only_if_they_are_measured(project):
    suite, gate = load_suite(write_suite(project), Cache()), Gate(metric="probe.Entropy.delta", max=1)
    checked = check_gate(gate, suite.document, suite.cells, [], plug_ins.metric_names("probe", SPECS))
    assert checked.metric == "probe.entropy.delta"
    with pytest.raises(QbenchError, match="does not measure"):
        check_gate(gate, suite.document, suite.cells, [])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"entropy": FLOATS[:3]}, "one number for each window"),
        ({"sure": []}, "one number for each item"),
        ({"cache_bytes": [1, 2]}, '"cache_bytes" must be one number'),
        ({"extra": 1}, "and returned"),
    ],
)
def test_values_that_do_not_fit_the_declaration_are_refused(wrong, words):
    with pytest.raises(QbenchError, match=words):
        plug_ins.as_samples(SPECS, {"entropy": FLOATS, "sure": SURE, "cache_bytes": 1} | wrong, "text", POSITIONS)


@pytest.mark.parametrize(
    "wrong", [{"name": "a.b"}, {"name": "delta"}, {"better": "less"}, {"samples": "token"}, {"number_format": "%"}]
)
def test_a_wrong_declaration_is_refused(wrong):
    with pytest.raises(QbenchError):
        dataclasses.replace(SPECS[0], **wrong)


def test_one_entry_in_the_table_adds_a_built_in_metric(monkeypatch, tmp_path, cli):
    place = Place("fidelity", 8, Detail.BRIEF)
    spec = MetricSpec("loss", "lower", WindowMean("nll", "divergence"), "loss a token", ".4f", place=place)
    monkeypatch.setitem(table.TABLE, "fidelity", (*table.TABLE["fidelity"], spec))
    monkeypatch.setitem(table.SPECS, "loss", spec)
    monkeypatch.setitem(table._MEASUREMENTS, "loss", "fidelity")
    cell = store(tmp_path, [{"metric": "loss", "max_regression": 0.1}])
    assert f"{np.mean(cell.samples.fidelity.nll):.4f}" in cli("report", tmp_path, "-v").output
    assert "loss a token" in (tmp_path / "report.md").read_text()
    assert cli("gate", tmp_path, "--baseline", tmp_path).code == 0


def test_declaring_a_metric_imports_nothing_slow():
    script = "import sys, qbench.stats.spec; assert not {'numpy', 'scipy', 'pydantic', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
