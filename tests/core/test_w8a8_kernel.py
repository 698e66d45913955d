"""int8 weights times int8 activations, on every instruction set, against int64 arithmetic in numpy."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from packed_planes import assert_same_bits
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.packed import PackedTensor, encode, linear

pytestmark = pytest.mark.usefixtures("backend")


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def holding(codes, scales):
    planes = {"data": torch.from_numpy(codes).view(torch.uint8), "scales": torch.from_numpy(scales).view(torch.uint8)}
    return PackedTensor("int8", codes.shape, planes)


def check(tokens, rows, cols, static=False, with_bias=True):
    rng = np.random.default_rng(cols)
    codes, scales = rng.integers(-128, 128, (rows, cols), np.int8), rng.uniform(0.1, 1, (rows, 1)).astype(np.float32)
    # Ties are common among bfloat16 values under a scale that is a power of two.
    x, bias = randn(tokens, cols).bfloat16().float(), randn(rows) if with_bias else None
    steps = np.float32([[2**-6]]) if static else np.abs(x.numpy()).max(1, keepdims=True) / np.float32(127)
    sums = np.rint(x.numpy() / steps).clip(-127, 127).astype(np.int64) @ codes.astype(np.int64).T
    expected = sums.astype(np.float32) * scales.T * steps
    found = linear(x, holding(codes, scales), bias, activations="int8", scale=torch.tensor(2**-6) if static else None)
    assert_same_bits(found, expected + bias.numpy() if with_bias else expected)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 30), st.integers(1, 140), st.integers(1, 400), st.booleans(), st.booleans())
def test_any_shape_gives_the_bits_of_exact_sums(tokens, rows, cols, static, with_bias):
    check(tokens, rows, cols, static, with_bias)


def test_shapes_on_the_edges_of_steps_blocks_and_passes(set_threads):
    for cols in (1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129):
        check(7, 5, cols)
    for tokens in range(1, 14):
        check(tokens, 3, 70, static=True)
    set_threads(3)
    check(75, 131, 4100)


@pytest.mark.parametrize("cols", [48, 256, 1 << 17, (1 << 17) + 1])
def test_extreme_codes_neither_saturate_nor_overflow(cols):
    codes = np.int8([[127], [-128]]).repeat(cols, 1)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, cols)
    found = linear(x, holding(codes, np.ones((2, 1), np.float32)), activations="int8")
    assert_same_bits(found, np.float32(np.outer([127, -127], [127, -128]) * cols))


@pytest.mark.parametrize("scale", [None, torch.tensor([0.02])])
def test_zeros_and_faults_stay_in_their_own_token(scale):
    packed, x = encode(randn(5, 100), "int8"), randn(6, 100, seed=1)
    clean = linear(x, packed, activations="int8", scale=scale)
    x[0], x[1, 99], x[2, 0] = 0, torch.nan, -torch.inf
    x[3] *= 1e-42
    found = linear(x, packed, activations="int8", scale=scale)
    assert not found[0].any()
    assert found[1:3].isnan().all()
    assert found[3].abs().max() < 1e-39
    assert torch.equal(found[4:], clean[4:])


def test_half_precision_is_narrowed_last():
    packed = encode(torch.full((2, 256), 0.01), "int8")
    found = linear(torch.full((3, 1, 256), 4.0).half(), packed, activations="int8")
    assert torch.equal(found, torch.full((3, 1, 2), 10.24).half())


def test_a_static_fp8_scale_saturates_as_torchs_cast_of_a_clamp():
    packed, x = encode(randn(5, 40), "fp8"), randn(3, 40, seed=1)
    rounded = (x * 512).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 512
    found = linear(x, packed, activations="fp8", scale=torch.tensor(1 / 512))
    torch.testing.assert_close(found, rounded @ packed.decode().T)


def test_gradients_and_the_compiler_see_the_same_product():
    packed, x, scale = encode(randn(5, 70), "int8"), randn(70, 3, seed=1).T.requires_grad_(), torch.tensor(0.03)

    def call(x):
        return linear(x, packed, activations="int8", scale=scale)

    for found in (call(x), torch.compile(call, fullgraph=True, backend="aot_eager")(x)):
        assert torch.equal(found, call(x.detach()))
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], packed.decode().sum(0).expand(3, 70))


def test_the_path_is_named(backend):
    name = "torch reference" if backend == "reference" else f"fused {backend}"
    assert encode(randn(4, 32), "int8").kernel_path(activations="int8") == f"w8a8 {name}"
    assert encode(torch.zeros(1, 140_000), "int8").kernel_path(activations="int8") == "w8a8 torch reference"


def test_a_scale_that_cannot_serve_is_refused():
    packed, x = encode(randn(4, 32), "int8"), randn(32)
    for scale in (0.5, torch.ones(2), torch.tensor(1)):
        with pytest.raises(QbenchError, match="one element"):
            linear(x, packed, activations="int8", scale=scale)
    for value in (-1.0, torch.inf, torch.nan):
        with pytest.raises(QbenchError, match="finite"):
            linear(x, packed, activations="int8", scale=torch.tensor(value))
    with pytest.raises(QbenchError, match="no format for the input"):
        linear(x, packed, scale=torch.tensor(1.0))
