"""The count that an inconclusive gate asks for, checked by drawing that many samples from the ones that it saw."""

import numpy as np
import pytest

from qbench.gates.judge import judge_cell
from qbench.stats import metrics
from qbench.store.results import Cell, Results
from qbench.store.samples import Samples, SpeedSamples, TaskSamples, TaskScore, Timings, WindowSamples
from qbench.store.suite_schema import Gate
from suite_files import stored_cells, write_fake_suite

# Each kind of sample: how many a run starts with, and the metrics that it gives.
KINDS = {
    "windows": (8, ["kl", "top1_agreement", "perplexity", "perplexity_ratio"]),
    "classifier": (200, ["kl"]),
    "right or wrong": (100, ["t.acc", "t.acc.delta", "t.acc.recovery", "t.flips"]),
    "graded": (30, ["t.acc"]),
    "rounds": (6, ["decode_tps", "decode_speedup"]),
}
GATES = [
    (kind, metric, key)
    for kind, (_, names) in KINDS.items()
    for metric in names
    for key in ("max", "min", "absolute", "relative")
    if (metric, key) != ("t.acc.delta", "relative")
]


def draw(kind, count, random):
    """A row for each sample, and columns for the float model, the earlier run and this one."""
    if kind == "right or wrong":
        right = random.random((count, 1)) < 0.6
        return (right ^ (random.random((count, 3)) < [0, 0.04, 0.08])).astype(float)
    if kind == "rounds":
        return random.lognormal(0, 0.1, (count, 3)) * [1, 0.5, 0.55]
    if kind == "classifier":  # a few close calls carry most of the KL
        doubt = random.lognormal(-4, 1.8, (count, 1)).clip(0, 0.7)
        return np.hstack([doubt, doubt * random.chisquare(1, (count, 2)) * [0.2, 0.24]])
    hardness = random.lognormal(0, 0.5, (count, 1))
    losses = hardness * random.lognormal(0, 0.1, (count, 2)) * [0.01, 0.012]
    return np.hstack([3 + hardness, losses] if kind == "windows" else [np.ones((count, 1)), 1 - losses])


def run(kind, rows, column):
    cells = []
    for scheme, own in (("baseline", rows[:, 0]), ("int8", rows[:, column])):
        samples = Samples()
        floats = cells[0].samples if cells else samples
        if kind in ("windows", "classifier"):
            kl, positions = own * bool(cells), [511 if kind == "windows" else 1] * len(rows)
            figures = {"kl": kl.tolist(), "nll": (rows[:, 0] + kl).tolist(), "top1": (1 - np.sqrt(kl) / 2).tolist()}
            samples.fidelity = WindowSamples(fingerprint="", positions=positions, kl_p99=1, **figures)
            found = metrics.fidelity_metrics(samples.fidelity, floats.fidelity)
        elif kind == "rounds":
            cell, baseline = (Timings(first_token=one, prefill=one, decode=one) for one in (own, rows[:, 0]))
            samples.speed = [SpeedSamples(batch=1, prompt=8, generate=4, machine="", cell=cell, baseline=baseline)]
            found = metrics.speed_metrics(samples.speed, not cells)
        else:
            score = TaskScore(value=own.mean(), higher_is_better=True, link="identity", items=own.tolist())
            samples.tasks = {"t": TaskSamples(fingerprint="", scores={"acc": score})}
            found = metrics.task_metrics("t", samples.tasks["t"], floats.tasks["t"])
        protocol = {"model": {"workload": "text-classification"}} if kind == "classifier" else {}
        fields = {"metrics": found, "samples": samples, "protocol": protocol}
        cells.append(Cell(id=f"m::{scheme}", model="m", scheme=scheme, status="passed", **fields))
    return Results(suite="s", cells=cells)


def outcome(kind, rows, metric, key, limit):
    (baseline, cell), earlier = run(kind, rows, 2).cells, None
    if key in ("absolute", "relative"):
        earlier, key, limit = run(kind, rows, 1), "max_regression", limit if key == "absolute" else f"{limit:.7%}"
    return judge_cell(cell, baseline, [Gate(metric=metric, **{key: limit})], earlier, "").gates[0]


def shares_decided(kind, metric, key, runs=6, repeats=15):
    """How often the gate is decided by the count that it asks for, and by a third of that."""
    random, count, decided = np.random.default_rng(0), KINDS[kind][0], []
    while len(decided) < runs * repeats:
        rows = draw(kind, count, random)
        seen = outcome(kind, rows, metric, key, 1.0).observed
        limit = seen.value + random.uniform(0.4, 0.9) * ((seen.low if key == "min" else seen.high) - seen.value)
        if limit < 0 and key in ("absolute", "relative"):
            continue
        needed = outcome(kind, rows, metric, key, limit).needed
        for _ in range(repeats if needed else 0):
            again = (rows[random.integers(0, count, size)] for size in (needed, needed // 3))
            decided.append([outcome(kind, one, metric, key, limit).status != "inconclusive" for one in again])
    return np.mean(decided, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "metric", "key"), GATES)
def test_the_count_decides_most_runs_and_a_third_of_it_does_not(kind, metric, key):
    enough, third = shares_decided(kind, metric, key)
    assert enough >= 0.7  # four in five, less the error of 90 draws
    assert third <= 0.6


def test_the_tokens_that_it_asks_for_decide_a_real_run(project, cli):
    def run_with(tokens, limit):
        gate = f'[[gates]]\nmetric = "kl"\nmax = {limit}'
        done = cli("run", write_fake_suite(project, f"[fidelity]\ntokens = {tokens}\ncontext = 64", gate))
        return done, stored_cells()["tiny::int8"]

    kl = run_with(512, 1)[1]["metrics"]["kl"]
    limit = kl["value"] + 0.7 * (kl["high"] - kl["value"])
    done, cell = run_with(512, limit)
    [gate] = cell["gates"]
    assert gate["needed_tokens"] == pytest.approx(64 * gate["needed"], rel=0.1)
    assert f"{gate['needed'] - 8} more (raise fidelity.tokens to {gate['needed_tokens']:,})" in done.output
    assert f"may qualify: about {gate['needed_tokens']:,} tokens in all would decide it" in done.output
    assert run_with(gate["needed_tokens"], limit)[1]["status"] != "inconclusive"


def test_no_count_is_promised_from_too_few_samples():
    gate = outcome("windows", draw("windows", 2, np.random.default_rng(0)), "kl", "max", 1.0)
    assert (gate.status, gate.needed) == ("inconclusive", None)
    assert "too few to tell how many would decide it (raise fidelity.tokens)" in gate.message


@pytest.mark.parametrize(("limit", "remedy"), [(100, "raise tasks.limit"), (500, "has no more"), (None, "has no more")])
def test_a_task_that_was_scored_whole_is_not_asked_for_more(limit, remedy):
    baseline, cell = run("right or wrong", draw("right or wrong", 100, np.random.default_rng(0)), 2).cells
    cell.protocol["tasks"] = {"limit": limit, "items": {"t": 100}}
    assert remedy in judge_cell(cell, baseline, [Gate(metric="t.acc", min=0.55)], None, None).reason
