"""The GGML types against llama.cpp's own library."""

import mmap

import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from llama_cpp_reference import ggml_quantize
from qbench.testing._samples import IMPORTANCES, WEIGHTS, every_weight, sample_importance, sample_weight
from qbench_kernels import core
from qbench_kernels.ggml.codebooks import GRID_SHAPES, iq4_values
from qbench_kernels.layouts import GGML_BLOCKS
from qbench_quantizers.formats import get_format
from qbench_quantizers.packed import encode

# test_grid_bytes.py has the IQ1, IQ2 and IQ3 types.
KINDS = [kind for kind in GGML_BLOCKS if kind not in GRID_SHAPES]


def assert_equals_llama_cpp(kind, weight, importance=None):
    found = get_format(kind).encode(weight, importance)["data"]
    np.testing.assert_array_equal(found, ggml_quantize(kind, weight, importance))


def with_neighbours(values):
    values = np.float32(values)
    return np.concatenate([np.nextafter(values, -np.inf), values, np.nextafter(values, np.inf)])


@pytest.mark.filterwarnings("ignore:.*importance is all zeros")
@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", KINDS)
def test_bytes_equal_llama_cpp(kind):
    rows_each = 9
    weight = every_weight(rows_each, 768)
    for importance_kind in IMPORTANCES:
        importance = sample_importance(importance_kind, 768)
        found = encode(weight, kind, importance).planes["data"].numpy()
        (wrong_rows,) = (found != ggml_quantize(kind, weight, importance)).any(axis=1).nonzero()
        assert {list(WEIGHTS)[row // rows_each] for row in wrong_rows} == set(), importance_kind


@pytest.mark.parametrize("kind", KINDS)
def test_rows_wider_than_one_task_equal_llama_cpp(kind):
    weight = sample_weight("heavy-tailed", 3, 4864)
    for importance in (None, sample_importance("spread", 4864)):
        assert encode(weight, kind, importance).to_bytes() == ggml_quantize(kind, weight, importance).tobytes()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "tensor"),
    [
        ("openai-community/gpt2", "wte.weight"),
        ("openai-community/gpt2", "h.2.mlp.c_proj.weight"),
        ("HuggingFaceTB/SmolLM2-135M", "model.layers.11.mlp.down_proj.weight"),
    ],
)
def test_real_weights_equal_llama_cpp(model, tensor):
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as checkpoint:
        weight = checkpoint.get_slice(tensor)[:128]
    for kind in KINDS:
        for importance in (None, weight.float().square().mean(0)):
            assert (
                encode(weight, kind, importance).to_bytes() == ggml_quantize(kind, weight.float(), importance).tobytes()
            )


@pytest.mark.usefixtures("back_end")
def test_f16_rounds_every_tie_as_torch_does():
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[:-1] + halves[1:]) / 2
    weight = torch.stack([halves[1:], -ties, ties.nextafter(halves[1:]), ties.nextafter(halves[:-1])])
    assert encode(weight, "f16").to_bytes() == weight.half().numpy().tobytes()


@pytest.mark.usefixtures("back_end")
def test_bf16_rounds_every_tie_as_llama_cpp_does():
    ties = (np.arange(0x7F7F, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    weight = with_neighbours(ties)
    assert_equals_llama_cpp("bf16", np.stack([weight, -weight]))


@pytest.mark.usefixtures("back_end")
def test_ggml_mxfp4_ties_go_toward_zero():
    weight = np.zeros((1, 32), np.float32)
    weight[0, :5] = 0.25, 0.75, 2.5, 5, 6
    assert encode(weight, "ggml_mxfp4").decode()[0, :5].tolist() == [0, 0.5, 2, 4, 6]


@pytest.mark.usefixtures("back_end")
def test_ggml_mxfp4_at_every_exponent_equals_llama_cpp():
    ties = with_neighbours([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 0, 0]) * np.resize([1, -1, -1], 24)
    # The logarithm of a peak a few steps under a power of two rounds up to it, the sooner the larger it is.
    peaks = [4, 5, -5, 7, *(8 - 2.0**-21 * np.arange(1, 50))]
    blocks = np.array([[peak, *ties, *[0] * 7] for peak in peaks])
    assert_equals_llama_cpp("ggml_mxfp4", np.float32(blocks.ravel() * 2.0 ** np.arange(-152, 125)[:, None]))


def e4m3_values_and_ties():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    return with_neighbours([*values, *(values[:-1] + values[1:]) / 2])


@pytest.mark.usefixtures("back_end")
def test_ggml_nvfp4_at_every_scale_and_tie_equals_llama_cpp():
    ties = with_neighbours([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0, 0, 0]) * np.resize([1, -1, -1, -1], 30)
    pattern = np.concatenate([[6], ties[:15], [-6], ties[15:]] * 2)
    assert_equals_llama_cpp("ggml_nvfp4", np.float32(pattern * e4m3_values_and_ties()[:, None]))


@pytest.mark.usefixtures("back_end")
def test_f8_e4m3_rounds_every_tie_as_llama_cpp_does_and_saturates():
    weight = np.float32([*e4m3_values_and_ties(), 448, 464, 470, 1000, 3e38])
    assert_equals_llama_cpp("f8_e4m3", np.stack([weight, -weight]))
    assert encode(np.float32([[448, 464, 470, -1000]]), "f8_e4m3").decode().tolist() == [[448, 448, 448, -448]]


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", ["tq1_0", "tq2_0", "q1_0", "q2_0"])
def test_ternary_ties_and_scales_too_small_to_invert_equal_llama_cpp(kind):
    pattern = np.random.default_rng(0).choice([-1, 0, *with_neighbours([-0.5, 0.5])], (1, 512))
    peaks = with_neighbours([1, 3, 0.37, 2.0**-127, 2.0**-128, 2.0**-129, 2.0**-148])
    assert_equals_llama_cpp(kind, np.float32(pattern * peaks[:, None]))


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", ["iq4_nl", "iq4_xs"])
def test_iq4_values_half_way_between_levels_equal_llama_cpp(kind):
    levels = np.float32(iq4_values())
    ties = with_neighbours((levels[:-1] + levels[1:]) / 2)
    # Only the first half of each 32 counts, and it lies on the levels, so the ties meet a scale of exactly 1.
    weight = np.tile(np.stack([[*levels, *[tie] * 16] for tie in ties]), 8)
    assert_equals_llama_cpp(kind, weight, np.float32(np.arange(256) % 32 < 16))
    assert_equals_llama_cpp(kind, weight)


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", ["iq4_nl", "iq4_xs"])
def test_iq4_under_importances_that_underflow_or_overflow_equals_llama_cpp(kind):
    weight = sample_weight("normal", 24, 256) * np.float32(np.logspace(-15, 5, 24))[:, None]
    for size in (1e-42, 1e-30, 1e-15, 1e15):
        assert_equals_llama_cpp(kind, weight, sample_importance("some-zeros", 256) * np.float32(size))


@pytest.mark.slow
def test_offsets_beyond_32_bits():
    if core.compiled() is None or psutil.virtual_memory().available < 3 << 30:
        pytest.skip("needs the compiled core and 3 GB of free memory")
    rows, cols = 2**17 + 1, 2**14
    # Pages that are never written share one page of zeros, so these 8 GB cost no memory.
    memory = mmap.mmap(-1, rows * cols * 4, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    weight = np.frombuffer(memory, np.float32).reshape(rows, cols)
    weight[-1] = sample_weight("normal", 1, cols)
    blocks = get_format("q4_0").encode(weight)["data"]
    assert np.array_equal(blocks[[0, -2, -1]], ggml_quantize("q4_0", weight[[0, -2, -1]]))
