"""Gates in `qbench run` and `qbench gate`."""

import json
from xml.etree import ElementTree

import pytest

import qbench
from suite_files import FIDELITY, SPEED, stored_cells, write_fake_suite, write_suite

REGRESSION = '[[gates]]\nmetric = "kl"\nmax_regression = "10%"'


def shipping(project, weights, *sections, write=write_fake_suite):
    return write(project, f'[scheme.ship]\nweights = "{weights}"', FIDELITY, *sections, schemes=["ship"])


@pytest.mark.slow
def test_a_planted_regression_fails_and_an_unchanged_run_passes(project, cli):
    first = cli(
        "run", shipping(project, "int8", REGRESSION, write=write_suite), "--out", "main", "--first-baseline", "-v"
    )
    assert (first.code, "SKIPPED" in first.output) == (0, True)
    assert "skipped" in (project / "main/report.md").read_text()
    assert cli("run", "suite.toml", "--baseline", "main", "--no-cache").code == 0
    assert cli("gate", "results/suite", "--baseline", "main/results.json").code == 0
    worse = cli("run", shipping(project, "int4", REGRESSION, write=write_suite), "--baseline", "main")
    assert (worse.code, stored_cells()["tiny::ship"]["status"]) == (1, "failed")
    assert "the limit is 10%" in worse.output
    assert cli("gate", "results/suite", "--baseline", "main").code == 1
    assert cli("gate", "main", "--baseline", "results/suite").code == 0
    assert not qbench.run("suite.toml", baseline="main").passed
    needs_baseline = cli("gate", "main")
    assert (needs_baseline.code, "needs --baseline" in needs_baseline.output) == (4, True)


def test_the_baseline_is_never_overwritten_even_through_a_link(project, cli):
    cli("run", shipping(project, "int8"), "--out", "main")
    (project / "link").symlink_to("main")
    before = (project / "main/results.json").read_bytes()
    for baseline in ("main", "link", "link/results.json"):
        assert cli("run", "suite.toml", "--out", "main", "--baseline", baseline).code == 4
    assert (project / "main/results.json").read_bytes() == before


def test_inconclusive_exits_1_unless_it_is_a_warning(project, cli):
    kl = qbench.run(shipping(project, "int4")).cells[1].metrics["kl"]
    limit = (kl.value + kl.high) / 2
    for choice, code in (("fail", 1), ("warn", 0)):
        result = cli(
            "run", shipping(project, "int4", f'[[gates]]\nmetric = "kl"\nmax = {limit}\ninconclusive = "{choice}"')
        )
        assert (result.code, cli("gate", "results/suite").code) == (code, code)
        assert "windows would decide it" in result.output


def test_stored_results_with_nothing_to_judge_do_not_pass(project, cli):
    cli("run", write_fake_suite(project))
    assert "declares no gates" in cli("gate", "results/suite").output
    suite = write_fake_suite(project, '[[gates]]\nmetric = "coverage"\nmin = 0.1', schemes=["int8", "fp8"])
    assert cli("run", suite, "-k", "int8").code == 0
    partial = cli("gate", "results/suite")
    assert (partial.code, "tiny::fp8: the cell is missing" in partial.output) == (1, True)
    cli("run", suite)
    assert cli("gate", "results/suite").code == 0
    file = project / "results/suite/results.json"
    document = json.loads(file.read_text())
    for broken in (float("nan"), float("inf"), None):
        document["cells"][1]["metrics"]["coverage"]["value"] = broken
        file.write_text(json.dumps(document))
        assert cli("gate", "results/suite").code == 1


def test_junit_xml_holds_each_cell_with_its_name_as_text(project, cli):
    model = '{ path = "./tiny.fake", name = "<script>&\\u0007" }'
    suite = write_fake_suite(
        project, '[[gates]]\nmetric = "bits_per_weight"\nmax = 1', models=[model], schemes=["int8", "fp8"]
    )
    assert cli("run", suite, "-x", "--junit-xml", "out/junit.xml").code == 1
    group = ElementTree.parse(project / "out/junit.xml").find("testsuite")
    assert [group.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    failed = group.find("testcase/failure/..")
    assert failed.get("name") == "<script>&\\x07::int8"
    assert "the limit is max 1, the float baseline 32" in failed.find("failure").text


@pytest.mark.parametrize("metric", ["decode_speedup", "decode_tps"])
def test_a_speed_gate_reaches_the_timing_loop(project, metric):
    gate = f'[[gates]]\nmetric = "{metric}"\nmax_regression = "20%"'
    baseline, cell = qbench.run(write_fake_suite(project, SPEED, gate), first_baseline=True).cells
    # With no --baseline this run may become one, so it takes four times the rounds.
    assert [len(one.samples.speed[0].cell.decode) for one in (baseline, cell)] == [4, 16]
    assert cell.protocol["speed"]["rounds"] == 16


def test_selecting_other_cells_without_a_baseline_clears_no_failure(project, cli):
    cli("run", shipping(project, "int8", REGRESSION), "--out", "main", "--first-baseline")
    assert cli("run", shipping(project, "int4", REGRESSION), "--baseline", "main").code == 1
    assert cli("run", "suite.toml", "-k", "baseline").code == 0
    assert stored_cells()["tiny::ship"]["status"] == "failed"


def test_raising_the_time_cap_gives_an_undecided_gate_more_rounds(project, measured):
    gate = '[[gates]]\nmetric = "decode_speedup"\nmin = 1e-9'
    statuses = []
    for cap in (1e-9, 1e-9, 600):
        measured.clear()
        suite = write_fake_suite(project, SPEED.replace("rounds = 4", f"rounds = 2\nmax_seconds = {cap}"), gate)
        statuses.append((qbench.run(suite).cells[1].status, bool(measured)))
    assert statuses == [("inconclusive", True), ("inconclusive", False), ("passed", True)]


def test_a_suite_of_the_baseline_alone_can_be_judged_later(project, cli):
    gate = '[[gates]]\nschemes = "baseline"\nmetric = "bits_per_weight"\nmax = 32'
    assert cli("run", write_fake_suite(project, gate, schemes=["baseline"])).code == 0
    assert cli("gate", "results/suite").code == 0
    assert "is a suite" in cli("gate", "suite.toml").output


def test_stored_results_that_would_dodge_a_gate_are_refused(project, cli):
    cli("run", write_fake_suite(project, '[[gates]]\nmetric = "coverage"\nmin = 0.1'))
    assert "--baseline is not used" in cli("gate", "results/suite", "--baseline", "results/suite").output
    doubled, aimless = (json.loads((project / "results/suite/results.json").read_text()) for _ in range(2))
    doubled["cells"].insert(0, doubled["cells"][1] | {"metrics": {}})
    aimless["resolved_suite"]["gates"][0]["models"] = ["other"]
    for document, words in ((doubled, "tiny::int8 twice"), (aimless, "matches no cell")):
        (project / "edited.json").write_text(json.dumps(document))
        result = cli("gate", "edited.json")
        assert (result.code, words in result.output) == (4, True)


def test_an_interrupted_run_leaves_no_earlier_junit_xml(project, cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    assert cli("run", write_fake_suite(project), "--junit-xml", "junit.xml").code == 0
    monkeypatch.setattr("qbench.cli.progress.Progress.finished", interrupt)
    assert cli("run", "suite.toml", "--junit-xml", "junit.xml").code == 2
    assert ElementTree.parse(project / "junit.xml").find("testsuite/testcase/skipped/..").get("name") == "tiny::int8"


def test_a_crashed_cell_fails_even_a_gate_that_its_figures_meet(project, cli):
    assert cli("run", write_fake_suite(project, '[[gates]]\nmetric = "coverage"\nmin = 0.1')).code == 0
    file = project / "results/suite/results.json"
    document = json.loads(file.read_text())
    document["cells"][1] |= {"status": "error", "reason": "the worker process died"}
    file.write_text(json.dumps(document))
    assert cli("gate", "results/suite").code == 1
