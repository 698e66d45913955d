"""The integer kernel rounds activations to 24 bits, and must step aside wherever that would show."""

import numpy as np
import pytest
import torch

from packed_planes import bound, expected_weights, layout_id, random_bytes, random_planes, worst_row_error
from qbench_kernels.layouts import KINDS, layout

# GGML's NVFP4 has no integer kernel, and no scale that is not finite.
OTHERS = ("int8", "f16", "bf16", "q8_0", "f8_e4m3", "ggml_nvfp4")
SPECS = [layout(kind) for kind in KINDS if kind not in OTHERS and "fp8" not in kind]
pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["avx2", "avx512"], indirect=True),
    pytest.mark.parametrize("spec", SPECS, ids=layout_id),
]


def pair(spec, planes, cols):
    return bound(spec, planes, cols), torch.from_numpy(expected_weights(spec, planes)).double()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("outliers", [1, 16, 256])
def test_outliers_of_any_size_on_the_smallest_weights_keep_the_bound(spec, outliers):
    weight, exact = pair(spec, random_planes(spec, 1, 4096), 4096)
    smallest = exact[0].abs().argsort()[:outliers]
    for size in 2.0 ** np.arange(2, 24):
        x = randn(32, 4096)
        x[:, smallest] *= size
        # The results of one row for many tokens are spread like those of many rows for one token.
        out = torch.cat([weight.linear(token) for token in x])
        assert worst_row_error(out, x.double() @ exact[0]) < 1e-4


def test_activations_of_any_magnitude_or_mostly_zero(spec):
    weight, exact = pair(spec, random_planes(spec, 9, 512), 512)
    x = randn(512)
    for hard in (*(x * 2.0**power for power in range(-100, 101, 4)), x * (x > 2), x * (torch.arange(512) < 16)):
        assert worst_row_error(weight.linear(hard), hard.double() @ exact.T) < 2e-6
    assert not weight.linear(torch.zeros(512)).any()


def test_the_largest_codes_and_digits_do_not_overflow(spec):
    planes = random_planes(spec, 8, 256)
    for byte in (0xFF, 0x77):
        filled = {name: plane.copy() for name, plane in planes.items()}
        # Only the scales differ from the random bytes that they were written over.
        filled["data"][planes["data"] == random_bytes(spec, 8, 256)["data"]] = byte
        weight, exact = pair(spec, filled, 256)
        # In units of a lane's largest, these have bytes of -128 and of 127.
        for digits in (0x7F0000, 0x7E7F7F, -0x7E8080):
            x = torch.full((256,), float(digits))
            x[::16] = 0x7F0000
            finite = exact.isfinite().all(1)
            error = (weight.linear(x) - x.double() @ exact.T).abs()
            assert finite.any()
            assert (error <= 2e-6 * x.double().abs() @ exact.abs().T)[finite].all()


def test_a_token_that_needs_floats_leaves_its_neighbour_alone(spec):
    weight, exact = pair(spec, random_planes(spec, 7, 512), 512)
    x = randn(2, 512)
    clean = weight.linear(x)
    for value in (1e9, torch.inf, torch.nan):
        x[0, 300] = value
        out = weight.linear(x)
        assert torch.equal(out[1], clean[1])
        torch.testing.assert_close(out[0], (x[0].double() @ exact.T).float(), equal_nan=True, rtol=1e-4, atol=1e-3)


def test_a_scale_that_is_not_finite_spoils_its_own_row_only(spec):
    weight, exact = pair(spec, random_bytes(spec, 400, 256), 256)
    out, broken = weight.linear(randn(256)), exact.isnan().any(1)
    # GGML's MXFP4 has no NaN, but its top scales overflow.
    assert (exact.isinf() if spec.kind == "ggml_mxfp4" else broken).any()
    assert out[broken].isnan().all()
    assert out[(exact.abs() < 1e30).all(1)].isfinite().all()
