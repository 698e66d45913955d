"""`precision` in whole runs: cells stop at different counts, and are compared on the windows that they share."""

import json
from pathlib import Path

import numpy as np
import pytest

import qbench
from chat_models import conversations, write_records
from qbench.leaderboard.ranks import rank
from qbench.protocols.inputs import Windows
from qbench.report.content.answer import find_answer
from qbench.report.content.fronts import KL, SIZE, find_front
from qbench.stats.metrics import fidelity_metrics
from qbench.stats.pairs import difference
from qbench.store.results import Cell, Metric, load_results
from qbench.store.samples import Samples, WindowSamples
from suite_files import write_fake_suite

TEXT = "[fidelity]\ntokens = 2560\ncontext = 16\n"


def mean(samples, field, count=None):
    return np.average(getattr(samples, field)[:count], weights=samples.positions[:count])


def test_a_cell_stops_when_its_interval_is_narrow_and_says_what_it_scored(project, cli):
    result = cli("run", suite := write_fake_suite(project, TEXT), "--precision", "5%")
    assert result.code == 0, result.output
    baseline, cell = load_results(Path("results/suite")).cells
    own, floats, kl = cell.samples.fidelity, baseline.samples.fidelity, cell.metrics["kl"]
    count = len(own.kl)
    assert 80 <= count < len(floats.kl) == 160
    assert 0.95 * kl.value <= kl.low < kl.high <= 1.05 * kl.value
    recorded = [cell.protocol["fidelity"][key] for key in ("tokens", "windows", "max_tokens", "precision")]
    assert recorded == [16 * count, count, 2560, "5%"]
    ratio = np.exp(mean(own, "nll") - mean(floats, "nll", count))
    assert cell.value("perplexity_ratio") == pytest.approx(ratio)
    assert cell.value("perplexity") == pytest.approx(baseline.value("perplexity") * ratio)
    whole = qbench.run(suite).cells[1]
    assert kl.low < whole.value("kl") < kl.high
    assert set(own.kl) < set(whole.samples.fidelity.kl)
    assert not any("ran out" in notice for notice in cell.notices)


def test_a_notice_says_when_the_tokens_ran_out_first(project):
    baseline, cell = qbench.run(write_fake_suite(project, TEXT, 'precision = "0.1%"')).cells
    assert len(cell.samples.fidelity.kl) == 160
    assert any("2,560 fidelity tokens ran out before the precision of 0.1%" in notice for notice in cell.notices)
    assert not any("ran out" in notice for notice in baseline.notices)


def test_the_first_windows_come_from_all_over_the_text():
    windows = Windows([[at, at] for at in range(1000)], "text", [], "prefixed-windows", 0)
    order = [ids[0] for ids in windows.shuffled().ids]
    assert sorted(order) == list(range(1000))
    assert {at // 125 for at in order[:64]} == set(range(8))
    assert windows.shuffled().fingerprint != windows.fingerprint


@pytest.mark.parametrize("precisions", [("30%", "0.1%"), pytest.param(("0.1%", "30%"), marks=pytest.mark.slow)])
def test_a_regression_is_judged_on_the_windows_that_both_runs_scored(project, precisions):
    write_records("chats.jsonl", conversations(160))
    names = ("kl", "kl[code]", "kl_p99", "top1_agreement", "perplexity", "perplexity_ratio")
    gates = [f'[[gates]]\nmetric = "{name}"\nmax_regression = "1%"' for name in names]
    suite = write_fake_suite(project, '[fidelity]\ntext = "chats.jsonl"\ncontext = 24', *gates)
    before = qbench.run(suite, out="before", first_baseline=True, precision=precisions[0]).cells[1]
    after = qbench.run(suite, baseline="before", precision=precisions[1]).cells[1]
    assert before.value("kl") != after.value("kl")
    assert [(one.status, one.observed.value) for one in after.gates] == [("passed", 0)] * len(names)
    Path("tiny.fake").write_text('{"noise": {"int8": 0.05}}')
    worse = qbench.run(suite, baseline="before", precision=precisions[1]).cells[1]
    now, then = worse.samples.fidelity, before.samples.fidelity
    count = min(len(now.kl), len(then.kl))
    assert worse.gates[0].status == "failed"
    assert worse.gates[0].observed.value == pytest.approx(mean(now, "kl", count) / mean(then, "kl", count) - 1)


def test_an_undecided_gate_on_a_cell_that_stopped_says_to_remove_the_precision(project):
    kl = qbench.run(write_fake_suite(project, TEXT), precision="20%").cells[1].value("kl")
    suite = write_fake_suite(project, TEXT, f'[[gates]]\nmetric = "kl"\nmax = {1.001 * kl}')
    gate = qbench.run(suite, precision="20%").cells[1].gates[0]
    assert (gate.status, "fidelity.precision" in gate.message) == ("inconclusive", True)


@pytest.mark.slow
def test_cells_that_stopped_apart_are_ranked_in_one_group(project, cli):
    suite = write_fake_suite(project, TEXT)
    runs = [qbench.run(suite, out=f"run{one}", precision=f"{one}%") for one in (0.1, 30)]
    assert len({run.cells[1].protocol["fidelity"]["tokens"] for run in runs}) == 2
    assert cli("leaderboard", "run0.1", "run30", "--out", "site").code == 0
    groups = [one for one in json.loads(Path("site/leaderboard.json").read_text())["groups"] if one["measure"] == "kl"]
    assert (len(groups), "up to 2560 tokens" in json.dumps(groups)) == (1, True)


def cell_of(scheme, kl, stopped_early):
    lists = {"positions": [9] * len(kl), "kl": list(kl), "nll": [1] * len(kl), "top1": [1] * len(kl)}
    samples = WindowSamples(fingerprint="text", kl_p99=1, stopped_early=stopped_early, **lists)
    metrics = fidelity_metrics(samples, None) | {"weight_bytes": Metric(value=100)}
    names = {"id": f"m::{scheme}", "model": "m", "scheme": scheme, "status": "passed"}
    return Cell(**names, metrics=metrics, samples=Samples(fidelity=samples))


def test_a_cell_that_stopped_on_easy_windows_takes_no_lead_from_that():
    kl = np.random.default_rng(0).uniform(0.009, 0.011, 128) * np.repeat([1, 1.3], 64)
    lucky, better = cell_of("lucky", 1.05 * kl[:64], True), cell_of("better", kl, False)
    assert lucky.value("kl") < better.value("kl")
    assert difference(lucky, better, "kl").value == pytest.approx(0.05 * kl[:64].mean())
    assert difference(better, lucky, "kl").value == pytest.approx(-0.05 * kl[:64].mean())
    assert find_front([lucky, better], KL, SIZE).members == [better]
    assert find_answer([lucky, better]).scheme == "better"
    assert rank([lucky, better], KL) == [(1, 1), (0, 2)]


@pytest.mark.parametrize(
    ("sections", "flags", "expected"),
    [
        ([TEXT, "precision = 0.05"], [], 'fidelity.precision: write a percentage between 0 and 100, as in "5%"'),
        ([TEXT], ["--precision", "0%"], "--precision: write a percentage"),
        ([], ["--precision", "5%"], "has no [fidelity] section"),
    ],
)
def test_a_mistake_stops_the_run(project, cli, sections, flags, expected):
    result = cli("run", write_fake_suite(project, *sections), *flags)
    assert (result.code, expected in " ".join(result.output.split())) == (4, True), result.output
