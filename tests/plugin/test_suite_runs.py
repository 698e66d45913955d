"""Suites as tests: what is measured, what fails, and what is shown."""

import json
import signal
import time
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest

from installed_plugin import start_pytest
from qbench.backends.fake import FakeBackend
from suite_files import FIDELITY, SPEED, write_fake_suite, write_suite
from worker_requests import before_request

pytestmark = pytest.mark.slow

BASELINE, INT8, MXFP4, FP8 = (f"suite.toml::tiny::{scheme}" for scheme in ("baseline", "int8", "mxfp4", "fp8"))
SCHEMES = ["int8", "mxfp4", "fp8"]
SIZE_GATE = '[[gates]]\nschemes = "mxfp4"\nmetric = "bits_per_weight"\nmax = 2\n'


def stored(project, folder="results/suite"):
    results = json.loads((project / folder / "results.json").read_text())
    return {cell["scheme"]: cell for cell in results["cells"]}, results["pending"]


@pytest.fixture
def loads(monkeypatch):
    """The scheme of each fake model that is loaded."""
    seen, load = [], FakeBackend.load

    def watched(backend, artifact, options):
        seen.append(artifact.scheme.name if artifact.scheme else "baseline")
        return load(backend, artifact, options)

    monkeypatch.setattr(FakeBackend, "load", watched)
    return seen


def test_a_failure_shows_value_interval_limit_and_baseline(project, run_pytest):
    write_suite(project, FIDELITY, '[[gates]]\nmetric = "perplexity"\nmax = 2')
    run = run_pytest("suite.toml", "--junitxml=junit.xml")
    assert (run.code, run.outcomes) == (1, {BASELINE: "passed", INT8: "failed"})
    cells, _ = stored(project)
    own, float_model = (cells[scheme]["metrics"]["perplexity"] for scheme in ("int8", "baseline"))
    expected = (
        f"tiny::int8: perplexity is {own['value']:.4g} (95% interval {own['low']:.4g} to {own['high']:.4g}); "
        f"the limit is max 2, the float baseline {float_model['value']:.4g}.\n"
        "Next, see which tensors cause the loss:\n  qbench explain ./tiny suite.toml::int8"
    )
    assert run.messages[INT8] == expected
    assert ".py" not in run.output
    assert f"Report: {project / 'results/suite/report.html'}" in run.output
    passed, failed = ElementTree.parse(project / "junit.xml").iter("testcase")
    assert (passed.get("name"), passed.find("failure"), failed.get("name")) == ("baseline", None, "int8")
    assert failed.find("failure").text == expected
    assert float(failed.find("properties/property[@name='perplexity']").get("value")) == own["value"]


def test_only_the_cells_that_run_are_measured(project, run_pytest, loads):
    write_fake_suite(project, schemes=SCHEMES)
    (project / "conftest.py").write_text(
        "def pytest_itemcollected(item):\n    if item.name == 'mxfp4': item.add_marker('skip')"
    )
    run = run_pytest("suite.toml", "-k", "fp")
    assert run.outcomes == {MXFP4: "skipped", FP8: "passed"}
    assert loads == ["baseline", "fp8"]
    cells, pending = stored(project)
    assert (list(cells), pending) == (["baseline", "fp8"], [])


def test_exit_first_and_last_failed(project, run_pytest, loads):
    write_fake_suite(project, SIZE_GATE, schemes=SCHEMES)
    assert run_pytest("suite.toml", "-x").outcomes == {BASELINE: "passed", INT8: "passed", MXFP4: "failed"}
    assert "fp8" not in loads
    assert stored(project)[1] == ["tiny::fp8"]
    assert run_pytest("suite.toml", "--lf").outcomes == {MXFP4: "failed"}
    write_fake_suite(project, schemes=SCHEMES)
    assert run_pytest("suite.toml", "--lf").outcomes == {MXFP4: "passed"}


def test_the_cache_and_the_folder_are_those_of_qbench_run(project, run_pytest, cli, loads):
    write_fake_suite(project, FIDELITY, schemes=["int8", "fp8"])
    assert cli("run", "suite.toml", "-k", "int8").code == 0
    from_cli = stored(project)[0]["int8"]
    assert run_pytest(FP8).outcomes == {FP8: "passed"}
    assert stored(project)[0]["int8"] == from_cli
    loads.clear()
    assert run_pytest("suite.toml", "--qbench-out=other").code == cli("run", "suite.toml").code == 0
    assert loads == []
    assert stored(project, "other") == stored(project)
    assert run_pytest(INT8, "--qbench-no-cache").code == 0
    assert loads == ["baseline", "int8"]


def test_inconclusive_fails_unless_the_gate_asks_for_a_warning(project, run_pytest):
    write_fake_suite(project, FIDELITY)
    run_pytest("suite.toml")
    gate = f'[[gates]]\nmetric = "kl"\nmax = {stored(project)[0]["int8"]["metrics"]["kl"]["value"]}\n'
    write_fake_suite(project, FIDELITY, gate)
    strict = run_pytest(INT8)
    assert strict.outcomes == {INT8: "failed"}
    assert "inconclusive on 8 windows" in strict.messages[INT8]
    write_fake_suite(project, FIDELITY, gate + 'inconclusive = "warn"')
    lenient = run_pytest(INT8)
    assert (lenient.code, lenient.warnings) == (0, [strict.messages[INT8]])


def test_a_regression_gate_is_skipped_visibly_and_judged_with_a_baseline(project, run_pytest, cli, monkeypatch):
    gate = '[[gates]]\nmetric = "weight_mse"\nmax_regression = "5%"\n'
    write_fake_suite(project, '[scheme.ours]\nweights = "int8"', gate, schemes=["ours"])
    monkeypatch.setenv("CI", "true")
    refused = run_pytest("suite.toml")
    assert (refused.code, "--qbench-first-baseline" in refused.output) == (1, True)
    first = run_pytest("suite.toml", "-qq", "--qbench-out=main", "--qbench-first-baseline")
    assert first.code == 0
    assert "tiny::ours: weight_mse max_regression 5% is skipped: there is no --qbench-baseline" in first.output
    same = run_pytest("suite.toml", "--qbench-baseline=main")
    assert (same.code, "is skipped" in same.output) == (0, False)
    write_fake_suite(project, '[scheme.ours]\nweights = "mxfp4"', gate, schemes=["ours"])
    worse = run_pytest("suite.toml", "--qbench-baseline=main")
    message = worse.messages["suite.toml::tiny::ours"]
    assert "against the baseline run's" in message
    judged = cli("gate", "results/suite", "--baseline", "main").output
    advice = [line.strip() for line in message.splitlines()[1:]]
    assert advice == [line.strip() for line in judged.splitlines()[1:-1]]
    assert "- the scheme: weights from int8 to mxfp4" in advice


def test_the_summary_has_the_answer_at_any_verbosity_and_a_command_keeps_its_flags(project, run_pytest):
    gate = '[[gates]]\nmetric = "kl"\nmax_regression = "5%"\n'
    write_fake_suite(project, FIDELITY, gate)
    for flags, table, detail in ((["-q"], False, False), ([], True, False), (["-v"], True, True)):
        output = run_pytest("suite.toml", "--qbench-out=main", "--qbench-first-baseline", *flags).output
        assert ("Ship int8: " in output, "\nscheme " in output, "Pareto" in output) == (True, table, detail)
    write_fake_suite(project, FIDELITY.replace("512", "256"), gate)
    message = run_pytest("suite.toml", "--qbench-baseline=main").messages[INT8]
    assert message.endswith("qbench run suite.toml --first-baseline --out results/suite-baseline")


def test_earlier_results_go_once_a_suite_is_selected_or_cannot_be_collected(project, run_pytest):
    suite, results = write_fake_suite(project), project / "results/suite/results.json"
    (project / "test_first.py").write_text("def test_fails(): assert False")
    assert run_pytest(suite).code == 0
    for dry_run in ("--collect-only", "--setup-plan", "--fixtures-per-test"):
        run_pytest(suite, dry_run)
    run_pytest("test_first.py", suite, "-k", "test_fails")
    assert results.exists()
    run_pytest("test_first.py", suite, "-x")
    assert not results.exists()
    assert (run_pytest(suite).code, results.exists()) == (0, True)
    write_fake_suite(project, schemes=["int9000"])
    assert (run_pytest(suite).code != 0, results.exists()) == (True, False)


def test_a_skipped_task_is_shown_with_its_remedy(project, run_pytest):
    write_fake_suite(project, '[tasks]\nnames = ["arc_easy"]\nlimit = 4')
    run = run_pytest(INT8, "-qq")
    assert run.code == 0
    assert "task arc_easy is skipped" in run.output
    assert "pass --qbench-data-dir DIR" in run.output


def test_an_unselected_baseline_that_fails_is_shown(project, run_pytest):
    write_fake_suite(project, '[[gates]]\nschemes = "baseline"\nmetric = "bits_per_weight"\nmax = 16')
    assert "tiny::baseline: this baseline was not selected, and did not pass" in run_pytest(INT8, "-q").output


def test_a_suite_that_cannot_start_says_so_once_and_spares_other_tests(project, run_pytest):
    write_fake_suite(project, "[fidelity]\ncontext = 4096", schemes=SCHEMES)
    alone = run_pytest("suite.toml", "-rN")
    assert (alone.code, alone.output.count("the model holds 2048 tokens"), ".py" in alone.output) == (1, 1, False)
    (project / "test_own.py").write_text("def test_own(): pass")
    mixed = run_pytest(INT8, FP8, "test_own.py")
    assert mixed.outcomes == {INT8: "failed", FP8: "failed", "test_own.py::test_own": "passed"}


def test_a_crashed_cell_fails_alone(project, run_pytest, monkeypatch):
    def crashing(request):
        if request.artifact and request.artifact.scheme and request.artifact.scheme.name == "int8":
            psutil.Process(request.worker.pid).kill()

    before_request(monkeypatch, crashing)
    write_suite(project, schemes=["int8", "fp8"])
    run = run_pytest("suite.toml")
    assert run.outcomes == {BASELINE: "passed", INT8: "failed", FP8: "passed"}
    assert "the worker process was killed" in run.messages[INT8]


def test_a_time_out_in_mid_call_does_not_spoil_the_next_cell(project, run_pytest, monkeypatch):
    interrupted = []

    def timing_out(request):
        if request.name == "has_room" and not interrupted:  # asked of the baseline's worker, which outlives the cell
            interrupted.append(request.worker)
            request.worker._connection.send((request.target, request.arguments, {}, False))
            pytest.fail("Timeout")
        assert request.worker not in interrupted

    before_request(monkeypatch, timing_out)
    write_suite(project, SPEED, schemes=["int8", "fp8"])
    assert run_pytest("suite.toml").outcomes == {BASELINE: "passed", INT8: "failed", FP8: "passed"}
    assert stored(project)[1] == ["tiny::int8"]


def test_a_test_that_changes_folder_does_not_move_the_results(project, run_pytest):
    write_fake_suite(project)
    (project / "test_own.py").write_text("import os\ndef test_own(): os.chdir('tiny')")
    assert run_pytest("test_own.py", "suite.toml").code == 0
    assert list(stored(project)[0]) == ["baseline", "int8"]


def test_stored_rounds_reach_pytest_benchmark_also_from_the_cache(project, run_pytest):
    write_fake_suite(project, SPEED + "batch = [1, 2]")
    for cached in (False, True):
        run = run_pytest("suite.toml", "--benchmark-json=benchmark.json", *["--benchmark-only"] * cached)
        assert run.outcomes == {BASELINE: "passed", INT8: "passed"}
        assert "tiny: decode of 3 tokens at batch 2" in run.output
        assert "tiny::int8[prefill@1]" in run.output
        entries = json.loads((project / "benchmark.json").read_text())["benchmarks"]
        assert {entry["fullname"]: entry["stats"]["data"] for entry in entries} == {
            f"suite.toml::tiny::{scheme}[{phase}@{samples['batch']}]": samples["cell"][phase]
            for scheme, cell in stored(project)[0].items()
            for samples in cell["samples"]["speed"]
            for phase in ("prefill", "decode")
        }
        assert [entry["extra_info"]["cached"] for entry in entries] == [cached] * 8
    assert run_pytest("suite.toml", "--benchmark-save=one").code == 0
    compared = run_pytest("suite.toml", "--benchmark-compare", "--benchmark-compare-fail=median:1%")
    assert (compared.code, "(0001_one)" in compared.output) == (0, True)
    for run in (
        run_pytest("suite.toml", benchmark=False),
        run_pytest("suite.toml", "--benchmark-disable"),
        run_pytest("suite.toml", "--benchmark-skip"),
    ):
        assert run.outcomes == {BASELINE: "passed", INT8: "passed"}
        assert "prefill@1" not in run.output


def test_ctrl_c_leaves_no_worker_and_records_what_is_left(project, site):
    speed = "[speed]\nprompt = 8\ngenerate = 100\nrounds = 1000\nmax_seconds = 600"
    write_suite(project, speed)
    process = start_pytest(project, site, "suite.toml")
    try:
        deadline, records = time.monotonic() + 120, project.parent / "cache" / "records"
        while not any('"peak_bytes"' in path.read_text() for path in records.glob("[0-9a-f]" * 32)):
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert len(descendants) >= 2  # the fork server, and a worker
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == pytest.ExitCode.INTERRUPTED, output
    for survivor in psutil.wait_procs(descendants, timeout=3)[1]:
        with suppress(psutil.NoSuchProcess):
            assert survivor.status() == psutil.STATUS_ZOMBIE
    assert stored(project)[1] == ["tiny::baseline", "tiny::int8"]
