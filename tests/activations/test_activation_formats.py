"""Activation formats: their names, their arithmetic and their bytes."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench import QbenchError
from qbench_quantizers.activations.formats import activation_format, activation_names
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.activations.rounding import from_bytes, group_count, range_scales, rounded, to_bytes
from qbench_quantizers.planning.scheme import parse_scheme

SPECS = [
    *activation_names(),
    *("int8:symmetric=false", "int4:symmetric=true,scale=16", "int3:group=8", "fp8:element=e5m2,scale=32"),
    *("mxfp6:element=e3m2", "mxfp8:scale=rceil", "int8:static", "int5:scale=channel", "fp8:static,scale=16"),
]


def noise(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(*shape[:-1], 1, generator=generator).exp()


def static_scales(format, width):
    ends = torch.linspace(1, 3, group_count(width, format))
    return range_scales(-ends / 2, ends, format) if format.static else None


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("block", [64, 16])
def test_integers_equal_torchs_fake_quantization(bits, symmetric, block):
    x = noise(9, 64)
    rows = x.view(-1, block)
    if symmetric:
        low, high = (-127, 127) if bits == 8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        scale, zero = rows.abs().amax(1) / ((high - low) / 2), torch.zeros(len(rows))
    else:
        low, high, least = 0, 2**bits - 1, rows.amin(1).clamp(max=0)
        scale = (rows.amax(1).clamp(min=0) - least) / high
        zero = (-least / scale).round()
    expected = torch.fake_quantize_per_channel_affine(rows, scale, zero.int(), 0, low, high)
    actual = rounded(x, activation_format(f"int{bits}:symmetric={symmetric},scale={block}")).view(-1, block)
    # torch multiplies by a reciprocal, so a tie may fall the other way. A negative symmetric peak is one.
    tie = ((rows / scale[:, None]).frac().abs() - 0.5).abs() < 1e-4
    assert tie.float().mean() < 0.1
    assert torch.equal(actual[~tie], expected[~tie])


@pytest.mark.parametrize(("element", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_fp8_equals_torchs_cast(element, dtype):
    x = noise(50, 64) ** 5
    scale = x.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    assert torch.equal(rounded(x, activation_format(f"fp8:element={element}")), (x / scale).to(dtype).float() * scale)


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4"])
def test_mx_equals_torchao(name, rule):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {"mxfp8": torch.float8_e4m3fn, "mxfp6": mx.DTYPE_FP6_E2M3, "mxfp4": torch.float4_e2m1fn_x2}[name]
    x = noise(64, 96).bfloat16().float()
    expected = mx.MXTensor.to_mx(x, element, 32, mx.ScaleCalculationMode[rule.upper()]).dequantize(torch.float32)
    assert torch.equal(rounded(x, activation_format(f"{name}:scale={rule}")), expected)


def test_a_static_range_saturates():
    quantizer = Quantizer("fp8:static")
    quantizer.set_range(torch.tensor([-1.0]), torch.tensor([448.0]))
    assert quantizer(torch.tensor([448.0, 464, 470, -1000, 17])).tolist() == [448, 448, 448, -448, 16]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(SPECS),
    st.integers(1, 70),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([0, 1e-40, 1e-20, 1e-3, 1, 100]),
    st.sampled_from([(1,), (1, 1, 1), (2, 3)]),
)
def test_bytes_hold_exactly_the_rounded_values_in_no_more_room_than_they_need(spec, width, dtype, size, leading):
    format, x = activation_format(spec), (noise(*leading, width, seed=width) * size).to(dtype)
    scales = static_scales(format, width)
    values, stored = rounded(x, format, scales), to_bytes(x, format, scales)
    assert (values.dtype, values.shape, stored.dtype) == (dtype, x.shape, torch.uint8)
    assert values.isfinite().all()
    assert (values.double() - x.double()).abs().max() <= x.abs().max()
    assert torch.equal(from_bytes(stored, width, dtype, format, scales), values)
    assert from_bytes(torch.zeros_like(stored), width, dtype, format, scales).isfinite().all()
    per_group = 0 if format.static else 1 if format.rule else 4 + (not format.symmetric)
    assert stored.shape[-1] <= math.ceil(width * format.bits / 8) + 2 + per_group * group_count(width, format)


@pytest.mark.parametrize("spec", ["int8", "int4", "fp8", "mxfp4"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(spec, fault):
    format, x = activation_format(spec), noise(2, 32)
    x[0, 3] = fault
    for values in (rounded(x, format), from_bytes(to_bytes(x, format), 32, x.dtype, format)):
        assert not values[0].isfinite().any()
        assert torch.equal(values[1], rounded(x[1], format))


def test_the_largest_half_does_not_round_to_infinity():
    x = torch.tensor([-65504, 65504], dtype=torch.float16)
    assert all(rounded(x, activation_format(spec)).isfinite().all() for spec in ("int4:symmetric=true", "int3"))


def test_gradients_equal_torchs_learnable_fake_quantization():
    x, weights = noise(6, 20).requires_grad_(), noise(6, 20, seed=1)
    quantizer = Quantizer("int8:static")
    quantizer.set_range(torch.tensor([-1.0]), torch.tensor([1.0]))
    quantizer.learn()
    ours = torch.autograd.grad((quantizer(x) * weights).sum(), (x, quantizer.log_gain))
    gain = torch.zeros(1, requires_grad=True)
    fake = torch._fake_quantize_learnable_per_tensor_affine(x, gain.exp() / 127, torch.zeros(1), -127, 127, 1.0)
    theirs = torch.autograd.grad((fake * weights).sum(), (x, gain))
    assert 0 < (ours[0] == 0).sum() < x.numel()
    torch.testing.assert_close(ours, (theirs[0], theirs[1][0]), rtol=1e-4, atol=1e-5)
    assert torch.equal(torch.autograd.grad((Quantizer("int4")(x) * weights).sum(), x)[0], weights)

    quantizer.log_gain.data.fill_(0.3)
    learnt = quantizer(x)
    quantizer.settle()
    assert (list(quantizer.parameters()), torch.equal(quantizer(x), learnt)) == ([], True)


@pytest.mark.parametrize(
    ("spelling", "name", "shown"),
    [
        (" INT8 ", "int8", "int8[per-token]"),
        ("int8:scale=token,symmetric=true", "int8", "int8[per-token]"),
        ("int8: Static", "int8:static=true", "int8[per-tensor, static]"),
        ("fp8:scale=tensor", "fp8:static=true", "fp8[per-tensor, static]"),
        ("int8:scale=channel", "int8:scale=channel,static=true", "int8[per-channel, static]"),
        ("int4:group=32", "int4:scale=32", "int4[blocks of 32, asymmetric]"),
        ("fp8:scale=1x128,element=e5m2", "fp8:element=e5m2,scale=128", "fp8[e5m2, blocks of 128]"),
        ("mxfp4:scale=floor", "mxfp4", "mxfp4[blocks of 32]"),
    ],
)
def test_spellings_have_one_name(spelling, name, shown):
    format = activation_format(spelling)
    assert (format.name, str(format), activation_format(name)) == (name, shown, format)


def test_a_scheme_reads_its_own_dict_back():
    rules = [{"match": "*.mlp", "activations": "Keep", "output": "int4:group=8"}]
    keys = {"activations": "int8:static", "kv_cache": "FP8", "matmuls": "keep", "ranges": "percentile:percent=99"}
    scheme = parse_scheme({**keys, "strict": False, "rules": rules})
    assert parse_scheme(json.loads(json.dumps(scheme.to_dict()))) == scheme
    assert (scheme.packs_weights, scheme.needs_calibration, scheme.takes_calibration) == (False, False, True)
    assert parse_scheme("FP8-W8A8").to_dict() == {"weights": "fp8", "head": "keep", "activations": "fp8"}
    assert parse_scheme({"weights": "int8", "activations": "keep"}).to_dict() == parse_scheme("int8").to_dict()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"activations": "in8"}, '^activations: unknown activation format "in8". Did you mean "int8"'),
        ({"activations": 8}, "^activations: expected a format"),
        ({"activations": "int8:statik"}, 'Did you mean "static"'),
        ({"activations": "int8:static=yes"}, "true or false"),
        ({"activations": "int8:scale=tensor,static=false"}, "depend on later tokens"),
        ({"activations": "int8:scale=4x32"}, "depend on later tokens"),
        ({"activations": "int8:static,scale=token"}, "serves every token"),
        ({"activations": "int8:scale=0"}, "unknown scale"),
        ({"activations": "int8:group=8,scale=8"}, "Keep one"),
        ({"activations": "int8:axis=1"}, "for input and output"),
        ({"kv_cache": "mxfp4:static"}, "^kv_cache: mxfp4: MX scales"),
        ({"kv_cache": "upstream"}, "^kv_cache: unknown activation format"),
        ({"activations": "int8", "ranges": "mse"}, "^ranges: no quantizer is static"),
        ({"activations": "int8:static", "ranges": "percentil"}, '^ranges: .*Did you mean "percentile"'),
        ({"activations": "int8:static", "ranges": "percentile:percent=0.999"}, "^ranges: .*a percentage"),
        ({"activations": "int8:static", "ranges": "smoothed:momentum=nan"}, "^ranges: smoothed: momentum"),
        ({"activations": "int8", "strict": "no"}, "^strict: expected true or false"),
        ({"activations": "int8", "method": "gptq"}, "^method: the scheme packs no weights"),
        ({"weights": "int8-w8a8"}, "is a scheme, not a format"),
        ({"rules": [{"match": "*", "output": "q4_k"}]}, r"^rules\[0\].output: unknown"),
        ({"activations": "keep"}, "packs nothing"),
    ],
)
def test_a_mistake_names_its_key(keys, message):
    with pytest.raises(QbenchError, match=message):
        parse_scheme(keys)
