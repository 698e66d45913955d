"""mxfp4 against torchao, and mx4 against FBGEMM."""

import sys

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

from qbench.testing._samples import every_weight
from qbench_kernels.encoding import ROUNDINGS
from qbench_quantizers.packed import encode

pytestmark = pytest.mark.usefixtures("back_end")

# From here up, FBGEMM's `even` overflows and stores zeros.
FBGEMM_EVEN_LIMIT = 0x7F600001


def fbgemm_bytes(weight, group=32, rounding="even"):
    if sys.platform != "linux":
        pytest.skip("fbgemm-gpu-cpu is built for Linux only")
    from fbgemm_gpu.quantize_utils import RoundingMode, fp32_to_mx4

    return fp32_to_mx4(weight, group, rounding_mode=RoundingMode[rounding]).numpy().tobytes()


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
