"""int2 to int8 against their definition, torchao's affine primitives and compressed-tensors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.grids import grid_of
from qbench_quantizers.packed import encode, linear

every_width = pytest.mark.parametrize("bits", range(2, 9))
both_kinds = pytest.mark.parametrize("symmetric", [False, True], ids=["zero-point", "symmetric"])


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def code_range(bits, symmetric):
    if not symmetric:
        return 0, 2**bits - 1
    return (-127, 127) if bits == 8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def by_definition(weight, bits, symmetric, height, width, half):
    """A tile at a time. Returns the values, and each one's step."""
    lowest, highest = code_range(bits, symmetric)
    values, steps = np.zeros_like(weight), np.zeros_like(weight)
    for top in range(0, weight.shape[0], height):
        for left in range(0, weight.shape[1], width):
            place = np.s_[top : top + height, left : left + width]
            low, high = weight[place].min(initial=0), weight[place].max(initial=0)
            step = (2 * max(-low, high) if symmetric else high - low) / np.float32(highest - lowest)
            step = np.float32(np.float16(step)) if half else step
            zero = np.float32(0) if symmetric else np.clip(np.rint(-low / step), lowest, highest)
            values[place] = (np.clip(np.rint(weight[place] / step) + zero, lowest, highest) - zero) * step
            steps[place] = step
    return values, steps


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    bits=st.integers(2, 8),
    symmetric=st.booleans(),
    scale=st.sampled_from(["tensor", "channel", "2", "16", "32", "96", "2x5", "7x32", "16x64", "1000x1000"]),
    rows=st.integers(1, 20),
    cols=st.integers(1, 300),
)
def test_values_are_the_definitions(back_end, monkeypatch, bits, symmetric, scale, rows, cols):
    monkeypatch.setattr("qbench_quantizers.layers.encoding.CHUNK_WEIGHTS", 1)
    cols += -cols % int(scale) if scale.isdigit() else 0
    named = {"tensor": f"{rows}x{cols}", "channel": f"1x{cols}"}.get(scale, scale if "x" in scale else f"1x{scale}")
    weight = (randn(rows, cols, seed=cols) + rows % 3 - 1).bfloat16().float()
    expected, steps = by_definition(weight.numpy(), bits, symmetric, *map(int, named.split("x")), scale.isdigit())
    packed = encode(weight, f"int{bits}:symmetric={symmetric},scale={scale}")
    np.testing.assert_array_equal(packed.decode(), expected)
    # An fp16 scale that rounds down leaves the ends of the range a little further out.
    assert (np.abs(expected - weight.numpy()) <= steps * (0.5001 + scale.isdigit() * 2.0 ** (bits - 11))).all()
    assert packed.planes["data"].shape == (rows, math.ceil(cols * bits / 8))
    x = randn(3, cols)
    torch.testing.assert_close(linear(x, packed), x @ torch.from_numpy(expected).T, atol=1e-4, rtol=1e-5)


@every_width
@both_kinds
def test_each_decoder_of_each_width(back_end, bits, symmetric):
    weight, x = randn(5, 576), randn(19, 576, seed=1)
    for group in (6, 16, 32, 96):
        expected = torch.from_numpy(by_definition(weight.numpy(), bits, symmetric, 1, group, half=True)[0])
        packed = encode(weight, f"int{bits}:symmetric={symmetric},group={group}")
        assert torch.equal(packed.decode(), expected)
        for tokens in (x[:1], x[:2], x[:4], x):
            torch.testing.assert_close(linear(tokens, packed), tokens @ expected.T, atol=1e-4, rtol=1e-5)


@every_width
@both_kinds
@pytest.mark.parametrize(
    ("scale", "block"), [("tensor", (64, 128)), ("channel", (1, 128)), ("16x32", (16, 32)), ("64", (1, 64))]
)
def test_scales_and_codes_are_torchaos(bits, symmetric, scale, block):
    ao = pytest.importorskip("torchao.quantization.quant_primitives")
    name, weight, ends = f"int{bits}:symmetric={symmetric},scale={scale}", randn(64, 128), code_range(bits, symmetric)
    grid, packed = grid_of(name), encode(weight, name)
    codes, scales = grid.unpack(packed)
    mapping = ao.MappingType.SYMMETRIC if symmetric else ao.MappingType.ASYMMETRIC
    step, zero = ao.choose_qparams_affine(weight, mapping, block, torch.int32, *ends)
    assert torch.equal(scales.scale.flatten(), step.flatten().to(grid.scale_dtype).float())
    if not symmetric:
        # torchao finds a zero point from the scale before it is rounded to fp16.
        differ = scales.zero.flatten() != zero.flatten()
        assert differ.float().mean() <= (2.0 ** (bits - 11) if scale == "64" else 0) + (scale == "64") * 0.02
        zero = scales.zero.int().view(zero.shape)
    step = scales.scale.view(step.shape)
    assert torch.equal(ao.dequantize_affine(codes.int(), block, step, zero, torch.int32, *ends), packed.decode())
    # It multiplies by the scale's reciprocal, so a value within rounding of a tie can go the other way.
    ties = (weight / grid.spread(scales.scale, 64, 128) % 1 - 0.5).abs() < 1e-4
    assert (ties | (ao.quantize_affine(weight, block, step, zero, torch.int32, *ends) == codes)).all()
    assert ties.float().mean() < 0.03


@pytest.mark.parametrize("bits", range(2, 8))
@both_kinds
@pytest.mark.parametrize(("scale", "strategy"), [("tensor", "tensor"), ("channel", "channel")])
def test_values_are_compressed_tensors(bits, symmetric, scale, strategy):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, arguments = randn(16, 96), QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy)
    seen = weight.reshape(1, -1) if scale == "tensor" else weight
    step, zero = calculate_qparams(seen.amin(1, keepdim=True), seen.amax(1, keepdim=True), arguments)
    found = encode(weight, f"int{bits}:symmetric={symmetric},scale={scale}").decode()
    assert torch.equal(found, fake_quantize(weight, step, zero, arguments))


@pytest.mark.parametrize(
    ("name", "bits_per_weight"),
    [
        ("int2", 2 + 18 / 32),
        ("int3", 3 + 19 / 32),
        ("int4", 4.625),
        ("int4:symmetric=true,group=128", 4.125),
        ("int5:symmetric=true,scale=channel", 5 + 32 / 1024),
        ("int7:scale=tensor", 7 + 64 / 2**18),
        ("int8:scale=128x128", 8 + 32 / 128**2),
    ],
)
def test_sizes(name, bits_per_weight):
    assert 8 * encode(randn(256, 1024), name).nbytes / 2**18 == bits_per_weight


def test_codes_are_a_little_endian_stream_of_bits():
    codes = [1, 7, 0, 5, 2, 6, 3, 4, 7]
    data = encode(torch.tensor([codes]).float(), "int3:scale=channel").planes["data"]
    assert int.from_bytes(data.numpy().tobytes(), "little") == sum(code << 3 * i for i, code in enumerate(codes))


@pytest.mark.parametrize("name", ["int3:scale=tensor", "int8:symmetric=false", "int6:symmetric=true,scale=2x8"])
def test_float16_is_refused_only_for_values_beyond_it(back_end, name):
    weight = torch.zeros(4, 32)
    weight[3, 9] = -60000
    assert encode(weight, name).decode(torch.float16).isfinite().all()
    with pytest.raises(QbenchError, match="beyond float16"):
        encode(2 * weight, name).decode(torch.float16)


def test_it_compiles_and_passes_gradients():
    packed, x = encode(randn(9, 70), "int3:scale=4x32"), randn(2, 70, seed=1).requires_grad_()
    found = torch.compile(lambda x: linear(x, packed), fullgraph=True, backend="aot_eager")(x)
    found.sum().backward()
    assert torch.equal(found, linear(x, packed))
    torch.testing.assert_close(x.grad, packed.decode().sum(0).expand(2, 70))
