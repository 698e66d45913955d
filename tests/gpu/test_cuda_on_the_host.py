"""The CUDA encoders' source and launch code, with a loop on the CPU in place of the GPU's threads."""

import pytest
import torch

from gpu_device import ON_GPU
from one_lane import (
    assert_first_faulty_row_is_found,
    assert_hard_cases_match,
    every_finite,
    host_encoder,
    peaks_around_powers_of_two,
    wrong_rows,
)
from qbench_kernels.errors import QbenchError
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import GGML_BLOCKS

pytestmark = pytest.mark.skipif(ON_GPU, reason="test_cuda_encoders.py runs these cases on the GPU")
each_kind = pytest.mark.parametrize("kind", GGML_BLOCKS)


@each_kind
def test_one_lane_gives_the_bytes_of_the_cpu(kind):
    assert_hard_cases_match(host_encoder(kind), rows_each=9)


@each_kind
def test_the_check_at_first_use_passes(kind):
    assert ggml.matches_the_cpu(host_encoder(kind))


@each_kind
def test_the_first_row_out_of_range_is_reported(kind):
    assert_first_faulty_row_is_found(host_encoder(kind))


def test_mxfp4_rounds_its_logarithm_as_the_cpu_does():
    assert wrong_rows(host_encoder("ggml_mxfp4"), peaks_around_powers_of_two()) == []


@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_sixteen_bit_value_is_read_exactly(kind, dtype):
    weight = every_finite(dtype)
    assert torch.equal(host_encoder(kind).encode(weight, None)[0], weight.view(torch.uint8))


def test_views_other_dtypes_and_empty_weights():
    encoder, values = host_encoder("q4_0"), torch.randn(64 * 96 + 1, generator=torch.Generator().manual_seed(0))
    matrix = values[1:].view(64, 96)
    for weight in (matrix, matrix.T, matrix[::2, :32], matrix[:1].expand(3, 96), matrix.double()):
        assert wrong_rows(encoder, weight) == []
    assert encoder.encode(matrix[:0], None)[0].shape == (0, 54)


@pytest.mark.parametrize(
    ("kind", "cols", "importance", "message"),
    [
        ("q4_k", 288, None, "not a whole number of blocks"),
        ("q4_k", 256, torch.ones(255), "one value for each of 256 columns"),
        ("iq2_xs", 256, None, "needs an importance"),
    ],
)
def test_what_a_kernel_would_misread_is_refused(kind, cols, importance, message):
    with pytest.raises(QbenchError, match=message):
        host_encoder(kind).encode(torch.ones(2, cols), importance)
