"""Timing, CUDA graphs and memory on a GPU, in this process. Without one, all that can runs on the CPU."""

import copy
import time

import pytest
import torch

from gpu_device import DEVICE, ON_GPU, needs_gpu

pytest.importorskip("pydantic")
pytest.importorskip("transformers")

from transformers import AutoModelForCausalLM

from graph_loops import record
from qbench.backends.torch import clocks
from qbench.backends.torch.decode import capture, loops, speed
from qbench.backends.torch.decode.graph_loop import CannotCaptureError, GraphLoop
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import placement
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.measurements.speed import Rounds
from qbench.store.suite_schema import Speed
from qbench.system.errors import ran_out
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_model, token_ids

STEPS = 6
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4, "vocab_size": 256}


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def lively(architecture="llama", dtype=torch.float32, **overrides):
    sizes = {"n_embd": 256} if architecture == "gpt2" else SIZES
    model = tiny_model(architecture, initializer_range=0.1, **sizes | overrides)
    return model.to(DEVICE, dtype).requires_grad_(False)


@needs_gpu
def test_events_time_the_devices_work_and_not_its_launch():
    torch.cuda._sleep(1)
    clock = clocks.idle_clock(DEVICE)
    begun, start = time.perf_counter(), clock.mark()
    torch.cuda._sleep(200_000_000)  # cycles, so 50 ms even at 4 GHz
    seconds = clock.between(start, clock.mark())
    assert 0.05 < seconds < time.perf_counter() - begun + 0.001


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {"num_key_value_heads": 2}), ("gpt2", {}), ("mistral", {"sliding_window": 9})],
)
def test_a_graph_gives_the_eager_loops_tokens_with_no_forward_pass(architecture, options):
    model, passes = lively(architecture, **options), []
    loop = GraphLoop(model, token_ids(batch=3).to(DEVICE), STEPS, record=record)
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    for seed, steps in ((0, STEPS), (1, 2), (2, STEPS)):
        ids = token_ids(batch=3, seed=seed).to(DEVICE)
        expected = loops.eager_loop(model).run(ids, steps).tokens
        passes.clear()
        assert loop.run(ids, steps).tokens.tolist() == expected.tolist()
        assert len(passes) == (1 if ON_GPU else 1 + steps)


def test_a_model_with_a_packed_head_and_embedding_is_captured():
    model, ids = lively(dtype=torch.bfloat16), token_ids(batch=1).to(DEVICE)
    quantize(model, {"weights": "int8", "head": "int8"})
    setup = speed.time_generation(model, Speed(prompt=ids.shape[1], generate=STEPS), 1, STEPS).setup
    expected = ("fused-cuda-graph", "CUDA events") if ON_GPU else ("static", clocks.HOST)
    assert (setup.uncaptured, setup.unfused, setup.loop, setup.clock) == (None, None, *expected)
    # A board draws tens to hundreds of watts, and this model's token takes under 10 ms.
    assert setup.joules_per_token is None or (ON_GPU and 1e-4 < setup.joules_per_token < 10)


@needs_gpu
def test_when_one_side_cannot_be_fused_both_capture_their_own_step():
    cell, baseline = lively(), lively()
    quantize(cell, {"weights": "int8", "kv_cache": "int8"})
    timers = [lambda *shape, model=model: speed.time_generation(model, *shape) for model in (cell, baseline)]
    measured = Rounds(Speed(prompt=7, generate=3, rounds=1), "", None).alternate(*timers)
    assert measured.samples.speed[0].loop == "cuda-graph"
    assert "the fused step cannot serve the model: its attention" in measured.notices[0], measured.notices


def test_a_compiled_step_is_captured():
    model, ids = lively(num_hidden_layers=1), token_ids().to(DEVICE)
    loop = GraphLoop(model, ids, STEPS, loops.CompiledLoop(model, ids, STEPS, backend="aot_eager"), record)
    assert loop.run(ids, STEPS).tokens.tolist() == loops.eager_loop(model).run(ids, STEPS).tokens.tolist()


@needs_gpu
def test_a_step_that_depends_on_python_state_is_refused():
    model, calls = lively(), []

    def flip_every_other_call(_, __, out):
        calls.append(out.shape[1])
        return out if calls[::-1].index(7) % 2 == 0 else -out

    model.model.embed_tokens.register_forward_hook(flip_every_other_call)
    with pytest.raises(CannotCaptureError, match="does not give the eager loop's"):
        GraphLoop(model, token_ids().to(DEVICE), STEPS)


@needs_gpu
@pytest.mark.parametrize("waiting", ["cell", "baseline"])
def test_both_sides_fall_back_when_one_reads_a_value_back(waiting):
    models = {"cell": lively(), "baseline": lively()}
    models[waiting].model.norm.register_forward_hook(lambda _, __, out: out if out.sum().item() else -out)
    timers = [lambda *shape, model=model: speed.time_generation(model, *shape) for model in models.values()]
    measured = Rounds(Speed(prompt=7, generate=3, rounds=1), "", None).alternate(*timers)
    assert measured.samples.speed[0].loop == "static"
    assert "waits for a value from the GPU" in measured.notices[-1], measured.notices


@needs_gpu
def test_a_capture_that_cuda_voids_leaves_the_device_usable():
    total, stream = torch.zeros(4, device=DEVICE), torch.cuda.current_stream()

    def waits():
        total.add_(torch.ones(4, device=DEVICE))
        event = torch.cuda.Event()
        event.record()
        event.synchronize()  # torch does not foresee this one
        return total

    with pytest.raises(RuntimeError):
        capture.record(waits, DEVICE)
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    assert torch.rand(4, device=DEVICE).isfinite().all()
    replay = capture.record(lambda: total.add_(1), DEVICE)
    assert replay().tolist() == [3, 3, 3, 3]


def test_a_checkpoint_loads_without_a_copy_on_the_host(tmp_path, monkeypatch):
    lively(dtype=torch.bfloat16).save_pretrained(tmp_path)
    real, devices = AutoModelForCausalLM.from_pretrained, set()

    def spy(*arguments, **options):
        model, report = real(*arguments, **options)
        devices.update(parameter.device.type for parameter in model.parameters())
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", spy)
    model, stored = loading.load_model(tmp_path, None if ON_GPU else "bfloat16", DEVICE, False)
    assert (devices, model.dtype, stored) == ({DEVICE.type}, torch.bfloat16, torch.bfloat16)


def test_weight_error_on_the_device_is_the_cpus():
    on_gpu = lively("gpt2", torch.bfloat16, n_layer=1)
    plans = [
        quantize_and_weigh(model, parse_scheme("int8"), None).weights.plan
        for model in (copy.deepcopy(on_gpu).cpu(), on_gpu)
    ]
    expected, actual = ([(row.squared_error or 0, row.squared_weight or 0) for row in plan] for plan in plans)
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=1e-6, atol=0)


@needs_gpu
def test_compacting_frees_the_blocks_that_small_tensors_pin():
    torch.cuda.empty_cache()
    before, layer = torch.cuda.memory_reserved(), torch.nn.Module()
    with torch.cuda.stream(torch.cuda.Stream()):  # so that it cannot land in a block of an earlier test
        torch.empty(256 << 20, dtype=torch.uint8, device=DEVICE)
        layer.register_buffer("kept", torch.full((32 << 20,), 7, dtype=torch.uint8, device=DEVICE))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before >= 256 << 20
    placement.compact(layer, DEVICE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 34 << 20
    assert (layer.kept == 7).all()


@needs_gpu
def test_torchs_own_message_is_known_as_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(1 << 42, dtype=torch.uint8, device=DEVICE)
    assert "out of GPU memory: 4096.00 GiB more were needed, and" in str(ran_out(caught.value)), caught.value
