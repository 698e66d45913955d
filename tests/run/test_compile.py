"""`compile = true`, through workers and the real compiler."""

import sys

import pytest

import qbench
from qbench.stats.series import series
from suite_files import SPEED, language_model, save_checkpoint, write_suite

pytestmark = pytest.mark.slow

GATES = '[[gates]]\nmetric = "decode_bandwidth"\nmin = 1\n[[gates]]\nmetric = "compile_seconds"\nmax = 3600'


def test_compiling_applies_to_both_sides_and_is_kept_apart_from_eager_timings(project, measured):
    save_checkpoint(project / "thin", language_model(num_hidden_layers=1))
    eager = qbench.run(write_suite(project, SPEED, models=["./thin"])).cells
    measured.clear()
    results = qbench.run(write_suite(project, SPEED + "compile = true", GATES, models=["./thin"]))
    assert results.passed, [cell.reason for cell in results.cells]
    assert [gate.status for gate in results.cells[1].gates] == ["passed", "passed"]
    assert measured == [("thin::baseline", "speed"), ("thin::int8", "speed")]
    for before, after in zip(eager, results.cells, strict=True):
        assert (before.protocol["speed"]["loop"], after.protocol["speed"]["loop"]) == ("static", "compiled")
        assert "compile_seconds" not in before.metrics
        assert after.value("compile_seconds") > max(after.samples.speed[0].cell.decode)
        assert after.samples.speed[0].step_bytes == after.value("weight_bytes") - (384 - 1) * 64 * 4
        assert sys.platform != "linux" or after.value("peak_memory_bytes") == before.value("peak_memory_bytes")
        for metric in ("decode_tps", "decode_speedup", "decode_bandwidth"):
            assert series(before, None, metric, None).basis != series(after, None, metric, None).basis


def test_a_model_that_cannot_be_compiled_ends_in_an_error_on_both_sides(project):
    save_checkpoint(project / "mamba", language_model("mamba"))
    for cell in qbench.run(write_suite(project, SPEED + "compile = true", models=["./mamba"])).cells:
        assert (cell.status, cell.value("decode_tps")) == ("error", None)
        assert "Remove `compile = true`" in cell.reason


def test_a_gate_on_compile_time_needs_compiling(project, cli):
    result = cli("run", write_suite(project, SPEED, GATES))
    assert result.code != 0
    assert "`compile = true`" in result.output
