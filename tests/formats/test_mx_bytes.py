"""The MX formats, nvfp4 and FP8 against torchao, and mx4 against FBGEMM."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

from qbench.testing._samples import every_weight, sample_weight
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.packed import encode

# The rules by which mx4 gives FBGEMM's bytes: all but the stochastic one.
ROUNDINGS = ("nearest", "floor", "even", "ceil")

pytestmark = pytest.mark.usefixtures("back_end")

# From here up, FBGEMM's `even` overflows and stores zeros.
FBGEMM_EVEN_LIMIT = 0x7F600001
# From here up, a peak can round to 2^128.
TOP_BINADE = 0x7F000000

OCP_ELEMENTS = {
    "mxfp4:": torch.float4_e2m1fn_x2,
    "mxfp6:": "fp6_e2m3",
    "mxfp6:element=e3m2,": "fp6_e3m2",
    "mxfp8:": torch.float8_e4m3fn,
    "mxfp8:element=e5m2,": torch.float8_e5m2,
}


def fbgemm_bytes(weight, group=32, rounding="even", element="e2m1"):
    if sys.platform != "linux":
        pytest.skip("fbgemm-gpu-cpu is built for Linux only")
    from fbgemm_gpu.quantize_utils import RoundingMode, fp32_to_mx4

    return fp32_to_mx4(weight, group, int(element[1]), int(element[3]), RoundingMode[rounding]).numpy().tobytes()


def blocks_under(peak_bits, size):
    """One bf16-valued block for each float32 bit pattern, which is its peak."""
    peaks = torch.from_numpy(peak_bits.astype(np.int32)).view(torch.float32)[:, None]
    rest = torch.rand(len(peaks), size - 1, generator=torch.Generator().manual_seed(0)) * 1.98 - 0.99
    return torch.cat([peaks, (peaks * rest).bfloat16().float()], dim=1)


def test_mxfp4_equals_torchao():
    every_bf16_peak = blocks_under(np.arange(0x7F80) << 16, 32)
    for weight in (torch.from_numpy(every_weight(9, 96)), every_bf16_peak, every_bf16_peak.bfloat16()):
        scales, data = to_mx(weight, torch.float4_e2m1fn_x2, 32)
        planes = encode(weight, "mxfp4").planes
        assert torch.equal(planes["scales"], scales.view(torch.uint8))
        assert torch.equal(planes["data"], data.view(torch.uint8))


def unpacked_codes(planes):
    """As torchao holds them: six-bit codes take a byte each."""
    if "high" not in planes:
        return planes["data"]
    low = torch.stack([planes["data"] & 15, planes["data"] >> 4], -1).flatten(1)
    return low | torch.stack([planes["high"] >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1) << 4


@pytest.mark.parametrize("scale", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("prefix", OCP_ELEMENTS)
def test_every_scale_mode_of_every_element_equals_torchao(prefix, scale):
    # The mantissas where a mode steps: 1, each element's largest, and the midpoints under 2.
    mantissas = np.array([0, 0x400000, 0x600000, 0x700000, 0x780000])
    steps = ((np.arange(1, 254)[:, None] << 23) + mantissas)[..., None] + np.array([-1, 0, 1, 2, 5, 11, 23, 44, 45, 90])
    peak_bits = np.concatenate([steps.ravel(), np.arange(0, TOP_BINADE >> 16, 3) << 16])
    for weight in (torch.from_numpy(every_weight(5, 96)), blocks_under(peak_bits, 32)):
        scales, codes = to_mx(weight, OCP_ELEMENTS[prefix], 32, ScaleCalculationMode[scale.upper()])
        packed = encode(weight, f"{prefix}scale={scale}")
        assert torch.equal(packed.planes["scales"], scales.view(torch.uint8))
        assert torch.equal(unpacked_codes(packed.planes), codes.view(torch.uint8))
        assert torch.equal(packed.decode(), to_dtype(codes, scales, OCP_ELEMENTS[prefix], 32, torch.float32))


@pytest.mark.parametrize("name", ["mxfp4:scale=ceil", "mxfp6:scale=even", "mxfp8:scale=rceil", "mx4:element=e3m0"])
def test_a_peak_that_would_round_to_infinity_is_refused(name):
    weight = torch.full((1, 32), 2.0**127)
    assert torch.equal(encode(weight, name).decode(), weight)
    with pytest.raises(QbenchError, match="too large"):
        encode(weight * 1.999, name)


@pytest.mark.parametrize("kind", ["normal", "heavy-tailed", "bf16-valued", "few-valued", "sparse", "uneven-blocks"])
def test_nvfp4_equals_torchao(kind):
    weight = torch.from_numpy(sample_weight(kind, 70, 208))
    expected = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))
    packed = encode(weight, "nvfp4")
    assert packed.planes["tensor_scale"].view(torch.float32).item() == expected.per_tensor_scale.item()
    assert torch.equal(packed.planes["scales"], expected.scale.view(torch.uint8))
    assert torch.equal(packed.planes["data"], expected.qdata.view(torch.uint8))
    assert torch.equal(packed.decode(), expected.dequantize(torch.float32))
    assert packed.nbytes == 70 * (104 + 13) + 4


@pytest.mark.parametrize(("element", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize(
    ("scale", "granularity"), [("channel", PerRow()), ("tensor", PerTensor()), ("block", PerBlock((128, 128)))]
)
def test_fp8_equals_torchao(element, dtype, scale, granularity):
    for kind in ("heavy-tailed", "bf16-valued", "uneven-blocks"):
        weight = torch.from_numpy(sample_weight(kind, 256, 384))
        expected = Float8Tensor.from_hp(weight, dtype, granularity)
        packed = encode(weight, f"fp8:element={element},scale={scale}")
        assert torch.equal(packed.planes["scales"].view(torch.float32).flatten(), expected.scale.flatten())
        assert torch.equal(packed.planes["data"], expected.qdata.view(torch.uint8))
        assert torch.equal(packed.decode(), expected.dequantize())


def test_fp8_blocks_at_an_edge_are_as_if_padded_with_zeros():
    weight = torch.from_numpy(sample_weight("uneven-blocks", 130, 257))
    padded = torch.nn.functional.pad(weight, (0, 127, 0, 126))
    packed = encode(weight, "fp8:scale=block")
    expected = Float8Tensor.from_hp(padded, granularity=PerBlock((128, 128))).dequantize()
    assert torch.equal(packed.decode(), expected[:130, :257])
    assert packed.nbytes == 130 * 257 + 2 * 3 * 4


@settings(derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 2200), st.integers(1, 150), st.sampled_from(ROUNDINGS), st.sampled_from(["e2m1", "e3m0"]))
def test_mx4_of_any_width_equals_fbgemm(cols, half_group, rounding, element):
    weight, group = torch.from_numpy(every_weight(2, cols)).unflatten(0, (2, -1)), 2 * half_group
    packed = encode(weight, f"mx4:group={group},rounding={rounding},element={element}")
    assert packed.to_bytes() == fbgemm_bytes(weight, group, rounding, element)

    from fbgemm_gpu.quantize_utils import mx4_to_fp32

    padded = mx4_to_fp32(packed.planes["data"], group, ebits=int(element[1]), mbits=int(element[3]))
    assert torch.equal(packed.decode(), padded[:, :cols].reshape(weight.shape))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_e3m0_equals_fbgemm_at_every_exponent(rounding):
    steps = (np.arange(1, 254)[:, None] << 23) + np.array([0, 0x3504F3, 0x400000])
    peak_bits = np.concatenate([(steps[..., None] + np.arange(-100, 100)).ravel(), np.arange(TOP_BINADE >> 16) << 16])
    weight = blocks_under(peak_bits, 4)
    found = encode(weight, f"mx4:group=4,rounding={rounding},element=e3m0").to_bytes()
    assert found == fbgemm_bytes(weight, 4, rounding, "e3m0")


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("group", [2, 16, 32, 192])
def test_mx4_equals_fbgemm(group, rounding):
    weight = torch.from_numpy(every_weight(9, 384))
    assert encode(weight, f"mx4:group={group},rounding={rounding}").to_bytes() == fbgemm_bytes(weight, group, rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_mx4_equals_fbgemm_where_a_float32_logarithm_rounds_up(rounding):
    # The mantissas of 1, the square root of 2 and 1.75 are where the roundings step, at every exponent.
    steps = (np.arange(1, 255)[:, None] << 23) + np.array([0, 0x3504F3, 0x600000])
    peak_bits = np.concatenate([(steps[..., None] + np.arange(-100, 100)).ravel(), np.arange(0x7F80) << 16])
    weight = blocks_under(peak_bits[peak_bits < FBGEMM_EVEN_LIMIT], 4)
    assert encode(weight, f"mx4:group=4,rounding={rounding}").to_bytes() == fbgemm_bytes(weight, 4, rounding)


@pytest.mark.parametrize(("name", "expected"), [("mxfp4", [0, 1, 2, 4]), ("mx4", [0.5, 1, 3, 6])])
def test_ties_at_scale_one(name, expected):
    weight = torch.zeros(1, 32)
    weight[0, :4] = torch.tensor([0.25, 0.75, 2.5, 5])
    assert encode(weight, name).decode()[0, :4].tolist() == expected
    assert (-encode(-weight, name).decode())[0, :4].tolist() == expected


@pytest.mark.parametrize("name", ["mxfp4", "mx4"])
def test_a_block_of_24_is_exact(name):
    packed = encode(torch.full((1, 32), 24.0), name)
    assert packed.to_bytes() == b"\x77" * 16 + bytes([129])
    assert packed.decode().tolist() == [[24.0] * 32]
