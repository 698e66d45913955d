import itertools
import sys

import numpy as np
import pytest

from qbench.backends.torch import clocks
from qbench.backends.torch.decode import speed
from qbench.measurements import speed as timing
from qbench.protocols.inputs import Round, TimingSetup
from qbench.stats import metrics, series
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench_kernels.errors import QbenchError
from suite_files import language_model


@pytest.mark.parametrize(("architecture", "loop"), [("gpt2", "static"), ("llama", "static"), ("mamba", "generate")])
def test_decode_is_timed_directly_over_a_fixed_count_whatever_eos_does(architecture, loop, monkeypatch):
    model, shapes, now, settings = language_model(architecture), [], [0.0], Speed(prompt=10, generate=5)
    model.generation_config.eos_token_id = list(range(model.config.vocab_size))
    model.generation_config.num_beams = 2
    speed.time_generation(model, settings, 3, 1)

    def spend_a_second_for_each_position(_, args):
        shapes.append(tuple(args[0].shape))
        now[0] += args[0].shape[1]

    model.get_input_embeddings().register_forward_pre_hook(spend_a_second_for_each_position)
    monkeypatch.setattr(clocks.time, "perf_counter", lambda: now[0])
    timed = speed.time_generation(model, settings, 3, 5)
    assert (timed.first_token, timed.prefill, timed.decode, timed.setup.loop) == (10, 10, 5, loop)
    assert shapes == [(3, 10), *[(3, 1)] * 5]
    assert model.generation_config.num_beams == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_counts_only_what_the_work_touches():
    np.ones(400 << 20, dtype=np.uint8)  # an earlier, higher peak
    idle = memory.resident_bytes()
    peak = memory.peak_bytes(lambda: np.ones(100 << 20, dtype=np.uint8))
    assert (peak - idle) / 2**20 == pytest.approx(100, abs=15)


def recorder(order, name):
    def timer(*_):
        order.append(name)
        return Round(1, 1, 1)

    return timer


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)


def test_rounds_alternate_and_swap_who_goes_first():
    order = []
    measured = timing.Rounds(Speed(rounds=4), "", None).alternate(recorder(order, "c"), recorder(order, "b"))
    assert "".join(order[2:]) == "bccbbccb"
    assert (len(measured.samples.speed[0].baseline.decode), measured.samples.speed[0].looks) == (4, 1)


@pytest.mark.parametrize(("decided_at", "looks", "exhausted"), [(10, [5, 10], False), (99, [5, 10, 20, 40], True)])
def test_a_gate_is_consulted_only_at_the_planned_looks(decided_at, looks, exhausted):
    asked = []

    def enough(samples):
        asked.append(len(samples[0].cell.decode))
        return asked[-1] >= decided_at

    measured = timing.Rounds(Speed(rounds=5), "", enough).alternate(recorder([], "c"), recorder([], "b"))
    assert (asked, measured.gave_up_at > 0, measured.samples.speed[0].looks) == (looks, exhausted, 4)


def test_extra_rounds_stop_at_the_time_cap(monkeypatch):
    monkeypatch.setattr(timing.time, "monotonic", itertools.count().__next__)
    rounds = timing.Rounds(Speed(rounds=5, max_seconds=2.5), "", lambda _: False)
    measured = rounds.alternate(recorder([], "c"), recorder([], "b"))
    assert (len(measured.samples.speed[0].cell.decode), measured.gave_up_at) == (7, 2.5)


def test_two_sides_in_different_loops_are_not_compared():
    def timer(loop):
        return lambda *_: Round(1, 1, 1, TimingSetup(loop, 8, None))

    with pytest.raises(QbenchError, match="do not compare"):
        timing.Rounds(Speed(), "", None).alternate(timer("static"), timer("generate"))
    with pytest.raises(QbenchError, match="do not compare"):
        timing.Rounds(Speed(), "", None).in_turn(timer("static"), lambda: None, timer("generate"))


def test_bandwidth_is_the_cells_bytes_for_each_step_whatever_the_batch():
    def timer(step_bytes, compile_seconds):
        return lambda *_: Round(1, 1, 2, TimingSetup("compiled", step_bytes, compile_seconds))

    rounds = timing.Rounds(Speed(batch=[1, 4], generate=10), "", None)
    figures = metrics.speed_metrics(rounds.alternate(timer(300, 7), timer(1200, 9)).samples.speed, is_baseline=False)
    assert figures["decode_bandwidth"].value == pytest.approx(10 * 300 / 2)
    assert figures["decode_bandwidth@4"].value == pytest.approx(10 * 300 / 2)
    assert (figures["decode_tps@4"].value, figures["compile_seconds@4"].value) == pytest.approx((20, 7))
    assert (series.higher_is_better(None, "decode_bandwidth@4"), series.higher_is_better(None, "compile_seconds")) == (
        True,
        False,
    )
