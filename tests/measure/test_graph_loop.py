"""The captured loop and its check, with plain calls standing in for a CUDA graph; and the fall-back of both sides."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graph_loops import plainly
from qbench.backends.torch import clocks
from qbench.backends.torch.decode import loops
from qbench.backends.torch.decode.graph_loop import CannotCaptureError, GraphLoop
from qbench.backends.torch.kernel_log import KernelLog
from qbench.measurements import speed as timing
from qbench.protocols.inputs import EVENTS, Round, TimingSetup
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system.errors import ran_out
from qbench_kernels.gpu.trust import KernelWarning
from qbench_quantizers.dispatch import quantize
from tiny_models import tiny_model, token_ids

STEPS = 9


def lively(architecture="llama", **overrides):
    return tiny_model(architecture, initializer_range=0.2, **overrides).requires_grad_(False)


@pytest.mark.parametrize("steps", [1, STEPS])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 10}),
        ("gemma2", {"sliding_window": 4}),
    ],
)
def test_the_fixed_step_gives_the_eager_loops_tokens(architecture, options, steps):
    model = lively(architecture, **options)
    loop = GraphLoop(model, token_ids(batch=3), steps, record=plainly)
    for seed in range(2):
        ids = token_ids(batch=3, seed=seed)
        assert torch.equal(loop.run(ids, steps).tokens, loops.eager_loop(model).run(ids, steps).tokens)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3", "gemma2"])
def test_the_fixed_step_reads_nothing_back_and_copies_nothing_from_the_host(architecture):
    """Either would void a capture."""
    called = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            called.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    def record(step, _):
        with Watching():
            step()
        return step

    GraphLoop(lively(architecture), token_ids(), STEPS, record=record)
    assert "argmax" in called
    assert not called & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "lift_fresh", "masked_select"}


def test_a_packed_bfloat16_model_passes_the_check():
    model = lively().bfloat16()
    quantize(model, "int8")
    assert GraphLoop(model, token_ids(batch=8), 40, record=plainly).name == "cuda-graph"


@pytest.mark.parametrize("scheme", ["int8-w8a8", "fp8-w8a8"])
def test_a_model_that_rounds_activations_is_held_to_its_own_uncaptured_step(scheme):
    """Its eager loop can differ by more than the tolerance, which a hook that reads the mask imitates."""
    model = lively()
    quantize(model, scheme)

    def magnified(_, __, inputs, out):
        out.logits *= 1.3 if "attention_mask" in inputs else 1

    def stuck(step, _):
        return lambda: (step(), step.__self__._position.sub_(1))[0]

    model.register_forward_hook(magnified, with_kwargs=True)
    assert GraphLoop(model, token_ids(), STEPS, record=plainly).name == "cuda-graph"
    with pytest.raises(CannotCaptureError, match="its step 2 does not give"):
        GraphLoop(model, token_ids(), STEPS, record=stuck)


@pytest.mark.slow
def test_a_compiled_step_can_be_the_one_recorded():
    model, ids = lively(num_hidden_layers=1), token_ids()
    loop = GraphLoop(model, ids, STEPS, loops.CompiledLoop(model, ids, STEPS, backend="aot_eager"), plainly)
    assert loop.name == "compiled-cuda-graph"
    assert torch.equal(loop.run(ids, STEPS).tokens, loops.eager_loop(model).run(ids, STEPS).tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["nothing runs", "the position stands still", "the token is not written"])
def test_a_replay_that_does_something_else_is_refused(fault, dtype):
    def record(step, _):
        loop, first = step.__self__, step()

        def replay():
            if fault == "nothing runs":
                return first
            kept = loop._position if fault == "the position stands still" else loop._token
            before, logits = kept.clone(), step()
            kept.copy_(before)
            return logits

        return replay

    with pytest.raises(CannotCaptureError, match="does not give the eager loop's logits and tokens"):
        GraphLoop(lively().to(dtype), token_ids(), STEPS, record=record)


def test_a_failed_capture_gives_its_cause_but_a_lack_of_memory_is_no_such_cause():
    def failing(error):
        def record(*_):
            raise error

        return record

    with pytest.raises(CannotCaptureError, match='"mamba" does not decode over a static cache'):
        GraphLoop(lively("mamba"), token_ids(), STEPS, record=plainly)
    with pytest.raises(CannotCaptureError, match=r"^not permitted$"):
        GraphLoop(lively(), token_ids(), STEPS, record=failing(RuntimeError("not permitted.\nAdvice")))
    with pytest.raises(torch.OutOfMemoryError):
        GraphLoop(lively(), token_ids(), STEPS, record=failing(torch.OutOfMemoryError("CUDA out of memory.")))


def test_a_gpu_is_timed_by_events_on_its_own_stream_once_it_is_idle(monkeypatch):
    calls = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            calls.append(stream)

        def synchronize(self):
            calls.append("ended")

        def elapsed_time(self, _):
            return 250.0

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append(f"{device} idle"))
    clock = clocks.idle_clock(torch.device("cuda:1"))
    assert clock.between(clock.mark(), clock.mark()) == 0.25
    assert calls == ["cuda:1 idle", "stream of cuda:1", "stream of cuda:1", "ended"]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)


def gpu_timer(uncapturable_batches=(), calls=None):
    """A round takes one second in a graph, and five outside one."""

    def timer(speed, batch, steps):
        refused = speed.cuda_graph and batch in uncapturable_batches
        captured = speed.cuda_graph and not refused
        setup = TimingSetup("cuda-graph" if captured else "static", 8, None, EVENTS, "it waits" if refused else None)
        (calls if calls is not None else []).append((batch, steps))
        return Round(1, 1, 1 if captured else 5, setup)

    return timer


def decode_seconds(measurement):
    return {seconds for one in measurement.samples.speed for seconds in (*one.cell.decode, *one.baseline.decode)}


def test_a_gpu_runs_every_length_before_its_first_timed_round(no_pauses):
    calls = []
    measured = timing.Rounds(Speed(batch=[1, 2], rounds=1), "", None).alternate(gpu_timer(calls=calls), gpu_timer())
    assert calls == [(1, 4), (2, 4), (1, 32), (2, 32), (1, 32), (2, 32)]
    assert (decode_seconds(measured), measured.protocol, measured.notices) == ({1}, {"clock": "CUDA events"}, [])


@pytest.mark.parametrize(
    ("cell", "baseline", "blamed"), [([2], [], "model"), ([], [2], "baseline"), ([1], [1], "model")]
)
def test_when_one_side_cannot_be_captured_at_one_batch_size_nothing_is(no_pauses, cell, baseline, blamed):
    measured = timing.Rounds(Speed(batch=[1, 2]), "", None).alternate(gpu_timer(cell), gpu_timer(baseline))
    assert (decode_seconds(measured), [one.loop for one in measured.samples.speed]) == ({5}, ["static", "static"])
    (notice,) = measured.notices
    assert f"for the baseline too, because the {blamed} cannot be captured: it waits." in notice


@pytest.mark.parametrize("refusing", ["model", "baseline"])
def test_when_one_side_cannot_be_fused_neither_is(no_pauses, refusing):
    def timer(side):
        def timed(speed, batch, steps):
            unfused = "it has a hook" if speed.fused_step and side == refusing else None
            loop = "static" if unfused else "fused-cuda-graph" if speed.fused_step else "cuda-graph"
            return Round(1, 1, len(loop), TimingSetup(loop, 8, None, EVENTS, unfused=unfused, joules_per_token=2.0))

        return timed

    measured = timing.Rounds(Speed(), "", None).alternate(timer("model"), timer("baseline"))
    (samples,), (notice,) = measured.samples.speed, measured.notices
    assert (decode_seconds(measured), samples.loop, samples.joules_per_token) == ({10}, "cuda-graph", 2)
    assert f"the fused step cannot serve the {refusing}: it has a hook." in notice


def test_a_cell_that_was_timed_in_turn_is_timed_again_if_its_baseline_cannot_be_captured(no_pauses):
    rounds, sides = timing.Rounds(Speed(rounds=3), "", None), (gpu_timer(), lambda: None, gpu_timer([1]))
    with pytest.raises(timing.RetimeError):
        rounds.in_turn(*sides)
    measured = rounds.in_turn(*sides)
    assert (decode_seconds(measured), len(measured.samples.speed[0].cell.decode), len(measured.notices)) == ({5}, 3, 2)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 1.96 GiB. GPU 0 has a total capacity of 79.18 GiB of which "
                "12.50 MiB is free."
            ),
            "out of GPU memory: 1.96 GiB more were needed, and 12.50 MiB of 79.18 GiB were free. Lower speed.batch",
        ),
        (RuntimeError("CUDA error: out of memory"), "out of GPU memory. Lower"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), "out of GPU memory. "),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "out of GPU memory. "),
        (MemoryError(), "out of memory. "),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "None"),
    ],
)
def test_a_failed_allocation_is_known_even_behind_another_error(error, expected):
    wrapper = ValueError("it cannot be loaded")
    wrapper.__context__ = error
    assert str(ran_out(error)).startswith(expected)
    assert str(ran_out(wrapper)).startswith(expected)


def test_a_kernels_warning_is_kept_for_every_later_measurement_and_still_shown():
    log, model = KernelLog(), lively()
    with pytest.warns(Warning, match="wrong|other") as shown, log.watching():  # noqa: PT031
        warnings.warn("int8 is wrong", KernelWarning, 1)
        warnings.warn("other", stacklevel=1)
    assert len(shown) == 2
    assert [log.noted(MeasurementResult(), model).kernel_faults for _ in range(2)] == [["int8 is wrong"]] * 2
