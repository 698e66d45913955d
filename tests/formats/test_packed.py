"""`encode`, `linear` and PackedTensor: bad input, chunks and memory."""

import tracemalloc

import numpy as np
import pytest
import torch

from qbench.testing._samples import sample_importance, sample_weight
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.packed import PackedTensor, encode, linear


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([[1.0] * 256], "is a list"),
        (torch.ones(256), r"shape \[256\]"),
        (torch.ones(2, 256, dtype=torch.int32), "dtype torch.int32"),
        (np.ones((2, 256), np.complex64), "dtype complex64"),
        (torch.ones(2, 256, device="meta"), "meta"),
        (np.full((2, 256), 1e300), "beyond float32"),
        (torch.ones(2, 576), 'multiple of 256, not 576. Use its fallback, "q5_0"'),
        (torch.ones(2, 33), 'Use its fallback, "f16"'),
    ],
)
def test_a_bad_weight_is_explained(weight, message):
    with pytest.raises(QbenchError, match=f"^wte: .*{message}"):
        encode(weight, "q4_k", name="wte")


@pytest.mark.parametrize("name", ["q4_k", "int8"])
@pytest.mark.parametrize(
    ("importance", "message"),
    [
        (torch.ones(255), r"shape \[255\]. Pass \[3, 256\]"),
        (torch.ones(1), r"shape \[1\]"),
        (torch.ones(2, 256), r"shape \[2, 256\]"),
        (torch.ones(3, 2, 256), r"shape \[3, 2, 256\]"),
        (torch.full((256,), torch.nan), "NaN"),
        (torch.arange(256) - 1, "negative"),
        (torch.full((256,), 1e38), "only ratios matter"),
        ("imatrix.gguf", "not an array"),
    ],
)
def test_a_bad_importance_is_explained(name, importance, message):
    with pytest.raises(QbenchError, match=f"^experts: the importance .*{message}"):
        encode(torch.ones(3, 2, 256), name, importance, name="experts")


def test_an_expert_with_no_importance_is_a_warning():
    importance = torch.ones(3, 256)
    importance[1] = 0
    with pytest.warns(UserWarning, match="^experts: 1 of 3 matrices have an importance of all zeros"):
        encode(torch.ones(3, 2, 256), "q4_k", importance, name="experts")


def test_one_importance_serves_a_whole_stack():
    weight, importance = sample_weight("normal", 6, 256), sample_importance("spread", 256)
    assert (
        encode(weight.reshape(3, 2, 256), "q4_k", importance).to_bytes()
        == encode(weight, "q4_k", importance).to_bytes()
    )


@pytest.mark.parametrize("name", ["int4", "q4_0"])
def test_chunks_do_not_change_the_bytes(name, monkeypatch):
    weight, importance = sample_weight("normal", 70, 96), sample_importance("spread", 96)
    whole = encode(weight, name, importance).to_bytes()
    monkeypatch.setattr("qbench_quantizers.layers.encoding.CHUNK_WEIGHTS", 1)
    assert encode(weight, name, importance).to_bytes() == whole


def test_a_half_precision_tensor_is_never_widened_whole():
    weight = torch.ones(4096, 4096, dtype=torch.bfloat16).T
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        encode(weight, "mxfp4")
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= weight.nbytes / 4


def test_a_half_precision_array_is_never_widened_whole():
    weight = np.ones((4096, 4096), np.float16)
    tracemalloc.start()
    try:
        packed = encode(weight, "mxfp4")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert packed.nbytes < peak < weight.nbytes


def test_the_kernel_path_is_named(back_end):
    expected = f"fused {back_end}" if back_end else "torch reference"
    assert encode(torch.ones(2, 32), "q8_0").kernel_path() == expected


def test_decoding_to_a_narrow_type_rounds_the_float32_values():
    packed = encode(sample_weight("normal", 4, 256), "q6_k")
    assert torch.equal(packed.decode(torch.bfloat16), packed.decode().bfloat16())
    with pytest.raises(QbenchError, match="float types"):
        packed.decode(torch.int8)


def test_planes_must_fit_the_shape():
    planes = encode(torch.ones(4, 64), "int4").planes
    assert PackedTensor("int4", (2, 2, 64), planes).decode().shape == (2, 2, 64)
    for name, shape in (("int4", (4, 32)), ("int4", (2, 128)), ("mxfp4", (4, 64))):
        with pytest.raises(QbenchError, match="do not hold a weight"):
            PackedTensor(name, shape, planes)


def test_to_moves_bytes_and_never_casts_them():
    packed = encode(torch.ones(4, 64), "int4")
    moved = packed.to("meta")
    assert (moved.device.type, moved.nbytes, packed.device.type) == ("meta", packed.nbytes, "cpu")
    with pytest.raises(QbenchError, match="cannot be cast"):
        packed.to(torch.float16)


@pytest.mark.parametrize("weight", [torch.ones(2, 32), encode(torch.ones(3, 2, 32), "int8")], ids=["float", "stack"])
def test_linear_takes_only_a_packed_matrix(weight):
    with pytest.raises(QbenchError, match="Pass what `encode` returns for a matrix"):
        linear(torch.ones(32), weight)
