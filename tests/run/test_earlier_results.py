"""Once a run has started, nothing that an earlier one wrote passes for its result."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import qbench
from qbench.execute.engine import Options, Run
from qbench.search.recipe import Destination
from suite_files import start_cli, stored_cells, wait_until, write_fake_suite, write_suite

GATE = '[[gates]]\nmetric = "weight_mse"\nmax = 1\n'
REGRESSION = '[[gates]]\nmetric = "weight_mse"\nmax_regression = "5%"\n'
OUTPUTS = [Path("results/suite", name) for name in ("results.json", "results.csv", "report.md", "report.html")]
RUN = ("run", "suite.toml", "--junit-xml", "junit.xml")


@pytest.fixture
def passed(project, cli):
    suite = write_fake_suite(project, GATE, schemes=["int8", "fp8"])
    assert cli(*RUN).code == cli("gate", "results/suite").code == 0
    return suite


def assert_nothing_passes(cli):
    assert [path for path in (*OUTPUTS, Path("junit.xml")) if path.exists()] == []
    gate = cli("gate", "results/suite")
    assert (gate.code, "did not finish" in gate.output) == (1, True)
    assert cli("leaderboard", "results/suite", "--out", "site").code == 4


def test_a_run_that_cannot_start_leaves_no_passing_output_and_loses_nothing(passed, cli, measured):
    good, before = passed.read_text(), stored_cells()
    mistakes = [
        (good + "[[", ()),
        (good.replace("./tiny.fake", "./moved"), ()),
        (good.replace("fp8", "fp9"), ()),
        (good, ("--device", "tpu")),
        (good, ("--baseline", "nowhere")),
        (good, ("-k", "nothing")),
        (None, ()),
    ]
    for text, options in mistakes:
        passed.unlink() if text is None else passed.write_text(text)
        assert cli(*RUN, *options).code in (4, 5)
        assert_nothing_passes(cli)
        passed.write_text(good)
        assert cli(*RUN, "-k", "int8").code == 0
        assert stored_cells() == before  # fp8 was not selected, and comes back
        assert not Path("results/suite/results.json.previous").exists()
    assert measured == []


def test_python_withdraws_them_too(passed):
    passed.write_text("models = 1")
    with pytest.raises(qbench.QbenchError):
        qbench.run(passed)
    assert not any(path.exists() for path in OUTPUTS)


def test_a_run_killed_before_its_first_cell(passed, cli):
    write_suite(passed.parent, GATE, schemes=["int8", "fp8"])  # a model that needs a fork server
    run = start_cli(*RUN)
    wait_until(lambda: run.poll() is not None or psutil.Process(run.pid).children())
    run.kill()
    run.communicate()
    assert run.returncode == -signal.SIGKILL
    assert_nothing_passes(cli)


def test_what_starts_no_run_leaves_them(passed, cli):
    before = [path.read_bytes() for path in (*OUTPUTS, Path("junit.xml"))]
    assert cli(*RUN, "--collect-only").code == 0
    assert cli("run", "suite.toml", "--baseline", "results/suite").code == 4
    assert [path.read_bytes() for path in (*OUTPUTS, Path("junit.xml"))] == before


def test_explain_and_search_withdraw_theirs(project, cli):
    Destination(Path("found.toml")).write("models = []", {".html": b"page", ".json": b"{}"})
    Path("why").mkdir()
    for name in ("why/explain.html", "why/explain.json"):
        Path(name).write_text("earlier")
    assert cli("search", "./moved", "--bits", "5", "-o", "found.toml").code == 4
    assert cli("explain", "./moved", "int8", "--out", "why").code == 4
    assert [path.suffix for path in (*project.glob("found.*"), *project.glob("why/*"))] == [".previous"] * 5


def test_two_suites_of_one_name_do_not_overwrite_each_other(project, cli):
    for folder, scheme in (("a", "int8"), ("b", "fp8")):
        Path(folder).mkdir()
        write_fake_suite(folder, schemes=[scheme])
    with Run("b/suite.toml", Options()) as early:
        early.start()
        assert cli("run", "a/suite.toml").code == 0
        with pytest.raises(qbench.QbenchError, match="another suite of the same name"):
            early.save()
    before = [path.read_bytes() for path in OUTPUTS]

    refused = cli("run", "b/suite.toml")
    assert (refused.code, "a/suite.toml" in refused.output, "--out" in refused.output) == (4, True, True)
    assert [path.read_bytes() for path in OUTPUTS] == before
    assert cli("run", "b/suite.toml", "--out", "results/b").code == 0
    assert cli("run", project / "b/../a/suite.toml").code == 0

    Path("a").rename("moved")
    assert cli("run", "moved/suite.toml").code == 0


def test_in_ci_a_regression_gate_needs_a_baseline_or_to_make_the_first(project, cli, monkeypatch, measured):
    suite = write_fake_suite(project, REGRESSION)
    monkeypatch.setenv("CI", "true")
    refused = cli("run", suite)
    assert (refused.code, "--first-baseline" in refused.output, measured) == (4, True, [])
    with pytest.raises(qbench.QbenchError, match="first_baseline=True"):
        qbench.run(suite)
    assert cli("run", suite, "--collect-only").code == cli("run", suite, "-k", "baseline").code == 0

    assert cli("run", suite, "--first-baseline", "--out", "main").code == 0
    assert qbench.run(suite, first_baseline=True).cells[1].gates[0].status == "skipped"
    assert qbench.run(suite, baseline="main").cells[1].gates[0].status == "passed"
    assert cli("run", suite, "--first-baseline", "--baseline", "main").code == 4
    monkeypatch.setenv("CI", "")
    assert cli("run", suite).code == 0


def test_a_draft_of_a_killed_save_leaves_the_cache(project, cli):
    drafts = [Path(os.environ["QBENCH_CACHE"], "calibrated", f".qbench-{digit * 32}.partial") for digit in "01"]
    for draft in drafts:
        draft.mkdir(parents=True)
    os.utime(drafts[0], (0, 0))
    assert cli("run", write_fake_suite(project), "-k", "baseline").code == 0
    assert [draft.exists() for draft in drafts] == [False, True]
    assert cli("cache", "clear").code == 0
    assert not drafts[1].exists()


@pytest.mark.parametrize("arguments", [["formats"], ["--version"], ["cache"]])
def test_output_to_a_full_disk_is_one_error(arguments):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "qbench", *arguments]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 4
    assert done.stderr == "error: cannot write the output: No space left on device. Make room, or write elsewhere.\n"
