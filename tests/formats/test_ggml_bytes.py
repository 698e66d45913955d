"""The GGML types against llama.cpp's own library."""

import mmap

import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from llama_cpp_reference import GGML_TYPES, ggml_quantize
from qbench.testing._samples import IMPORTANCES, WEIGHTS, every_weight, sample_importance, sample_weight
from qbench_kernels import core
from qbench_quantizers.formats import get_format
from qbench_quantizers.packed import encode


@pytest.mark.filterwarnings("ignore:.*importance is all zeros")
@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("kind", GGML_TYPES)
def test_bytes_equal_llama_cpp(kind):
    rows_each = 9
    weight = every_weight(rows_each, 768)
    for importance_kind in IMPORTANCES:
        importance = sample_importance(importance_kind, 768)
        found = encode(weight, kind, importance).planes["data"].numpy()
        (wrong_rows,) = (found != ggml_quantize(kind, weight, importance)).any(axis=1).nonzero()
        assert {list(WEIGHTS)[row // rows_each] for row in wrong_rows} == set(), importance_kind


@pytest.mark.parametrize("kind", GGML_TYPES)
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
    for kind in GGML_TYPES:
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
