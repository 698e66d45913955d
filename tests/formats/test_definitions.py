"""int8, int4 and fp8 against their definitions, written out in numpy."""

import numpy as np
import pytest
import torch

from qbench.testing._samples import every_weight
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.packed import encode, linear

pytestmark = pytest.mark.usefixtures("back_end")


def over(values, scales):
    return np.divide(values, scales, out=np.zeros_like(values), where=scales > 0)


def test_int8_follows_its_definition():
    weight = every_weight(5, 101)
    scales = np.abs(weight).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.rint(over(weight, scales)).clip(-127, 127).astype(np.int8)
    assert encode(weight, "int8").to_bytes() == codes.tobytes() + scales.tobytes()


def test_int8_ties_go_to_even():
    weight = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -3.5]])
    assert encode(weight, "int8").decode().tolist() == [[127, 0, 2, 2, 0, -4]]


def test_int8_accumulates_wide_and_narrows_last():
    found = linear(torch.full((1, 256), 4.0, dtype=torch.float16), encode(torch.full((1, 256), 0.01), "int8"))
    assert found.item() == torch.tensor(10.24, dtype=torch.float16).item()


@pytest.mark.parametrize("group", [2, 32, 160])
def test_int4_follows_its_definition(group):
    weight = every_weight(5, 3 * group)
    groups = weight.reshape(len(weight), 3, group)
    low, high = groups.min(axis=2, keepdims=True, initial=0), groups.max(axis=2, keepdims=True, initial=0)
    scales = ((high - low) / np.float32(15)).astype(np.float16).astype(np.float32)
    zeros = np.rint(over(-low, scales)).clip(0, 15)
    codes = (np.rint(over(groups, scales)) + zeros).clip(0, 15)
    found = encode(weight, f"int4:group={group}").decode().numpy()
    assert np.array_equal(found, ((codes - zeros) * scales).reshape(weight.shape))


def test_int4_bytes_by_hand():
    # Range -3 to 12: scale 1, zero point 3. Then range 0 to 30, widened from 5: scale 2, zero point 0.
    packed = encode(torch.tensor([[-3, 12, 0.5, 1.5, 5, 30, 7, 8]]), "int4:group=4")
    assert packed.to_bytes() == bytes([0xF0, 0x53, 0xF2, 0x44]) + np.float16([1, 2]).tobytes() + bytes([0x03])
    assert encode(torch.ones(1, 64), "int4").nbytes * 8 / 64 == 4.625


def test_fp8_equals_torchs_cast():
    weight = every_weight(5, 101)
    scales = np.abs(weight).max(axis=1, keepdims=True) / np.float32(448)
    codes = torch.from_numpy(over(weight, scales).clip(-448, 448)).to(torch.float8_e4m3fn)
    assert encode(weight, "fp8").to_bytes() == codes.view(torch.uint8).numpy().tobytes() + scales.tobytes()


def test_fp8_rounds_every_tie_as_torch_does():
    levels = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (levels[:-1] + levels[1:]) / 2
    row = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    weight = torch.stack([row, -row])
    assert torch.equal(encode(weight, "fp8").planes["data"], weight.to(torch.float8_e4m3fn).view(torch.uint8))


def test_fp8_scales_a_small_fp16_row_in_fp32():
    weight = torch.tensor([[0, 0.005, -0.002, 0]], dtype=torch.float16)
    torch.testing.assert_close(encode(weight, "fp8").decode(), weight.float(), rtol=2**-4, atol=0)


def test_fp8_saturates():
    # 600 / 448 rounds to 1 of the least float32, so these reach the cast at scale 1 and beyond 448.
    least = 2.0**-149
    packed = encode(torch.tensor([[448.0, 464, 470, -600]]).double() * least, "fp8")
    assert packed.to_bytes() == bytes([0x7E, 0x7E, 0x7E, 0xFE]) + np.float32(least).tobytes()


@pytest.mark.parametrize(
    ("name", "value"), [("q8_0", 1e7), ("q4_1", -7e4), ("q6_k", 1e20), ("int4", 1e6), ("f16", 65520)]
)
def test_a_scale_that_would_overflow_is_an_error(name, value):
    weight = torch.ones(20, 256)
    weight[18, 200] = value
    with pytest.raises(QbenchError, match=rf"^lm_head\.weight: values are too large for {name}"):
        encode(weight, name, name="lm_head.weight")
