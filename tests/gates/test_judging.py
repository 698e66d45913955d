"""Gates on synthetic samples."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.gates.judge import enough_rounds, judge_cell
from qbench.stats import metrics
from qbench.store.results import Cell, Metric, Results
from qbench.store.samples import MemorySamples, Samples, SpeedSamples, TaskSamples, TaskScore, Timings, WindowSamples
from qbench.store.suite_schema import Document, Gate

HARDNESS = np.array([0.4, 0.6, 0.7, 0.8, 1.0, 1.1, 1.4, 2.0])
RIGHT = [1.0] * 60 + [0.0] * 40


def timings(seconds):
    return Timings(first_token=list(seconds), prefill=list(seconds), decode=list(seconds))


def run(
    kl=0.01, answers=RIGHT, seconds=0.5, *, floats=RIGHT, seed=0, data="data", machine="here", load=1.0, noise=0.02
):
    """A float cell and a quantized one, whose KL, answers and decode time are as given."""
    random, cells = np.random.default_rng(seed), []
    for scheme, level, items, duration in (("baseline", 0.0, floats, 1.0), ("int8", kl, answers, seconds)):
        kls = level * HARDNESS * random.lognormal(0, 0.02, 8)
        windows = WindowSamples(
            fingerprint=data, positions=[511] * 8, kl=kls, nll=3 + HARDNESS + kls, top1=np.exp(-kls), kl_p99=9 * level
        )
        scores = {
            "acc": TaskScore(value=np.mean(items), higher_is_better=True, link="identity", items=items),
            "f1": TaskScore(value=np.mean(items), higher_is_better=True),
        }
        own, other = (timings(load * mean * random.lognormal(0, noise, 6)) for mean in (duration, 1.0))
        speed = SpeedSamples(
            batch=1, prompt=8, generate=4, machine=machine, cell=own, baseline=other if cells else None
        )
        memory = MemorySamples(machine=machine, batch=[1], peak_bytes=[int(1e9 * duration)], idle_bytes=0)
        tasks = {"task": TaskSamples(fingerprint=data, scores=scores)}
        samples = Samples(fidelity=windows, tasks=tasks, speed=[speed], memory=memory)
        reference = cells[0].samples if cells else samples
        figures = metrics.fidelity_metrics(samples.fidelity, reference.fidelity)
        figures |= metrics.task_metrics("task", samples.tasks["task"], reference.tasks["task"])
        figures |= metrics.speed_metrics([speed], not cells) | metrics.memory_metrics(memory)
        figures["weight_bytes"] = Metric(value=int(1000 * duration))
        cells.append(
            Cell(id=f"m::{scheme}", model="m", scheme=scheme, status="passed", metrics=figures, samples=samples)
        )
    return Results(suite="s", environment={"machine": machine}, cells=cells)


def judge(results, earlier=None, **gate):
    baseline, cell = results.cells
    return judge_cell(cell, baseline, [Gate(**gate)], earlier, results.environment["machine"])


def flipped(lost, gained=0):
    return [0.0] * lost + RIGHT[lost:60] + [1.0] * gained + RIGHT[60 + gained :]


EVERY_METRIC = list(run().cells[1].metrics)


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({"max": 0.03}, "passed"),
        ({"max": 0.0125}, "inconclusive"),
        ({"max": 0.009}, "inconclusive"),
        ({"max": 0.002}, "failed"),
        ({"min": 0.002}, "passed"),
        ({"min": 0.009}, "inconclusive"),
        ({"min": 0.03}, "failed"),
        ({"min": 0.002, "max": 0.004}, "failed"),
    ],
)
def test_the_whole_interval_decides(limits, status):
    assert 0.009 < run().cells[1].value("kl") < 0.0125
    assert judge(run(), metric="kl", **limits).status == status


def test_an_exact_metric_passes_at_its_limit():
    assert [judge(run(), metric="weight_bytes", max=limit).status for limit in (500, 499)] == ["passed", "failed"]


def test_inconclusive_is_accepted_only_as_a_warning():
    cells = [judge(run(), metric="kl", max=0.0125, inconclusive=choice) for choice in ("fail", "warn")]
    assert [(cell.status, cell.accepted) for cell in cells] == [("inconclusive", False), ("inconclusive", True)]
    assert not judge(run(), metric="kl", max=0.002, inconclusive="warn").accepted


@pytest.mark.parametrize("answers", [flipped(3, 2), flipped(2, 3), flipped(2, 2), flipped(3, 3)])
def test_a_hundred_items_cannot_resolve_one_point(answers):
    for cell in (
        judge(run(answers=answers), metric="task.acc.delta", min=-0.01),
        judge(run(answers=answers), run(), metric="task.acc", max_regression=0.01),
    ):
        [outcome] = cell.gates
        assert cell.status == "inconclusive"
        # 3,900 items tell 5% of flips from one point; a sample that happens to gain one has twice the gap.
        assert 900 <= outcome.needed <= 5000
        assert f"about {outcome.needed:,} items" in cell.reason


def test_the_count_said_to_be_needed_does_decide():
    needed = judge(run(answers=flipped(2, 2)), metric="task.acc.delta", min=-0.01).gates[0].needed
    times = needed // 100
    assert judge(run(answers=flipped(2, 2) * times, floats=RIGHT * times), metric="task.acc.delta", min=-0.01).accepted


def test_an_estimate_with_no_interval_is_inconclusive():
    cell = judge(run(answers=[1.0] * 3, floats=[1.0] * 3), metric="task.acc", min=0.1)
    assert cell.status == "inconclusive"
    assert "at least 4" in cell.reason


@pytest.mark.parametrize("metric", EVERY_METRIC)
@pytest.mark.parametrize("limit", [0.0, "0%"])
def test_identical_samples_pass_any_regression_gate(metric, limit):
    now, earlier = run(answers=flipped(3, 2)), run(answers=flipped(3, 2))
    assert judge(now, earlier, metric=metric, max_regression=limit).status == "passed"


@pytest.mark.parametrize("metric", EVERY_METRIC)
def test_each_metric_knows_its_better_direction(metric):
    good, bad = run(answers=flipped(1)), run(kl=0.5, answers=flipped(40), seconds=2.0, seed=1)
    assert judge(bad, good, metric=metric, max_regression="1%").status == "failed"
    assert judge(good, bad, metric=metric, max_regression="1%").status == "passed"


def test_pairing_sees_a_regression_that_the_two_intervals_hide():
    now, earlier = run(kl=0.012, seed=1), run()
    assert now.cells[1].metrics["kl"].low < earlier.cells[1].value("kl")
    cell = judge(now, earlier, metric="kl", max_regression="10%")
    assert cell.status == "failed"
    assert cell.gates[0].observed.value == pytest.approx(now.cells[1].value("kl") / earlier.cells[1].value("kl") - 1)
    assert re.search(r"kl is \S+ \(95% interval .* against the baseline run's .* the limit is 10%", cell.reason)
    assert judge(now, earlier, metric="kl", max_regression=0.01).status == "passed"


def test_a_change_in_the_float_models_answers_widens_a_paired_delta():
    steady = judge(run(answers=flipped(2)), run(), metric="task.acc.delta", max_regression=0.5).gates[0].observed
    now = run(answers=flipped(2), floats=flipped(20, 20))
    moved = judge(now, run(), metric="task.acc.delta", max_regression=0.5).gates[0].observed
    assert moved.value == pytest.approx(steady.value)
    assert moved.high - moved.low > 2 * (steady.high - steady.low)


@pytest.mark.parametrize("metric", ["kl", "kl_p99", "perplexity", "task.acc", "task.f1", "task.flips"])
def test_runs_on_other_data_are_incomparable(metric):
    cell = judge(run(), run(data="other"), metric=metric, max_regression="1000%", inconclusive="warn")
    assert (cell.status, "not comparable" in cell.reason) == ("failed", True)


def test_only_speed_ups_compare_across_machines():
    now, earlier = run(machine="slower", load=3.0, seed=1), run()
    for metric in ("decode_tps", "ttft_ms", "peak_memory_bytes"):
        assert "hardware" in judge(now, earlier, metric=metric, max_regression="1000%").reason
    assert judge(now, earlier, metric="decode_speedup", max_regression="20%").status == "passed"


def test_what_is_missing_never_passes():
    gate = {"metric": "kl", "max_regression": "1000%", "inconclusive": "warn"}
    holed, bare = run(), run()
    holed.cells[1].metrics["kl"] = Metric(value=None, reason="the logits are not finite")
    bare.cells[1].samples = Samples()
    for now, earlier in [(run(), Results(suite="s", cells=[])), (holed, run()), (run(), holed), (run(), bare)]:
        assert judge(now, earlier, **gate).status == "failed"
    assert "not finite" in judge(holed, metric="kl", max=1e9).reason
    assert judge(run(), metric="task.unknown", max=1e9).status == "failed"
    assert judge(run(), run(kl=0.0), **gate).status == "failed"


def test_a_regression_gate_with_no_baseline_is_skipped():
    cell = judge(run(), metric="kl", max_regression="1%")
    assert (cell.status, cell.gates[0].status) == ("passed", "skipped")


@pytest.mark.parametrize(
    ("globs", "gated"),
    [
        ({}, [0, 1]),
        ({"schemes": "*"}, [0, 1]),
        ({"schemes": ["BASELINE", "{fp,int}8"]}, [1, 1]),
        ({"models": "x*"}, [0, 0]),
    ],
)
def test_gates_reach_the_float_cell_only_by_name(globs, gated):
    gates = [Gate(metric="kl", max=1, **globs)]
    assert [len(judge_cell(cell, None, gates, None, None).gates) for cell in run().cells] == gated


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(EVERY_METRIC), st.floats(0.001, 0.1), st.integers(0, 9), st.floats(0, 1), st.floats(0, 1))
def test_a_looser_limit_never_gives_a_worse_verdict(metric, kl, lost, limit, slack):
    now, order = run(kl, flipped(lost), seed=1), ["failed", "inconclusive", "passed"]
    tight, loose = (judge(now, run(), metric=metric, max_regression=one).status for one in (limit, limit + slack))
    assert order.index(tight) <= order.index(loose)


def test_planned_looks_keep_the_error_rate_when_the_truth_is_on_the_limit(monkeypatch):
    from qbench.measurements import speed as timing
    from qbench.protocols.inputs import Round

    monkeypatch.setattr(timing.time, "sleep", lambda _: None)
    document = Document(models=["m"], schemes=["int8"], speed={}, gates=[{"metric": "decode_speedup", "min": 1.0}])
    enough, random = enough_rounds(run().cells[1], document, None), np.random.default_rng(0)

    def timer(*_):
        return Round(*random.lognormal(0, 0.2, 3))

    endings = [timing.Rounds(document.speed, "", enough).alternate(timer, timer) for _ in range(400)]
    # Every verdict here is a false one. Four looks at 95% each would give one about 15% of the time.
    assert np.mean([not ending.gave_up_at for ending in endings]) <= 0.06


def test_an_improvement_from_zero_passes_a_relative_gate():
    assert judge(run(answers=flipped(0, 20)), run(), metric="task.acc.delta", max_regression="10%").status == "passed"


@pytest.mark.parametrize("metric", ["kl", "weight_bytes", "decode_speedup"])
def test_runs_in_other_dtypes_are_incomparable(metric):
    now, earlier = run(), run()
    now.cells[1].dtype, earlier.cells[1].dtype = "float32", "bfloat16"
    cell = judge(now, earlier, metric=metric, max_regression="1000%")
    assert (cell.status, "float32 here, and in bfloat16 in the baseline run" in cell.reason) == ("failed", True)


def test_an_undecided_regression_gets_more_rounds_in_an_outside_runtime_too():
    gates = [{"metric": "decode_speedup", "max_regression": "1%"}]
    document = Document(models=["m"], schemes=["int8"], scheme={"int8": {"runtime": "x"}}, speed={}, gates=gates)
    earlier, blank = run(noise=0.3), Cell(id="m::int8", model="m", scheme="int8", status="passed")
    earlier.cells[1].protocol = {"scheme": {"runtime": "x"}}
    assert not enough_rounds(blank, document, earlier)(run(noise=0.3, seed=1).cells[1].samples.speed)


def test_a_window_of_a_few_tokens_does_not_decide_a_regression():
    now, earlier = run(seed=1), run()
    for cell in (*now.cells, *earlier.cells):
        cell.samples.fidelity.positions = [511] * 3 + [1] * 5
    assert judge(now, earlier, metric="kl", max_regression="1000%").status == "inconclusive"


def test_a_relative_change_in_perplexity_is_as_sure_as_its_ratio():
    now, earlier = run(kl=0.1), run(kl=0.0)
    observed = judge(now, earlier, metric="perplexity", max_regression="1%").gates[0].observed
    ratio = now.cells[1].metrics["perplexity_ratio"]
    assert (observed.low, observed.high) == pytest.approx((ratio.low - 1, ratio.high - 1))


def test_a_regression_on_its_limit_is_inside_it():
    assert judge(run(answers=flipped(1)), run(), metric="task.f1", max_regression=0.01).status == "passed"


def test_a_narrow_miss_shows_the_digits_that_decide_it():
    assert "is 500; the limit is max 499.999," in judge(run(), metric="weight_bytes", max=499.999).reason
