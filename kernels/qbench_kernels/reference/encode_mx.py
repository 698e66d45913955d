"""The encoders of the MX layouts and of nvfp4, in plain torch. Each takes groups [rows, groups, size]."""

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1, E3M0, E4M3, Element
from qbench_kernels.reference.decode import element_values
from qbench_kernels.reference.encode_elements import Encoded, element_codes, in_units, pack_fields, power_of_two
from qbench_kernels.reference.encode_search import divide, rounded_once
from qbench_kernels.rounding import Rounding, noise

# FBGEMM stores no exponent byte above this.
_MX4_TOP = 252


def encode_ocp(element: Element, groups: Tensor, rule: str | None) -> Encoded:
    peaks = groups.abs().amax(2, keepdim=True)
    if rule == "rceil":
        # torchao takes the logarithm in float32, and does not scale a block whose exponent byte is 0.
        exponents = rounded_once(torch.log2, divide(peaks, element.largest)).ceil().clamp(min=-127).int() + 127
        gains = torch.where(exponents == 0, 1.0, power_of_two(127 - exponents))
    else:
        carry = 0x7FFFFF if rule == "ceil" else 1 << (22 - element.mantissa_bits) if rule == "even" else 0
        exponents = (((peaks.view(torch.int32) + carry) >> 23) - element.top_power).clamp(min=0)
        # torchao never divides by less than 2^-126, even where it stores 2^-127.
        gains = power_of_two(127 - exponents.clamp(min=1))
    codes = element_codes(element, groups * gains).flatten(1)
    if element.bits == 6:
        planes = {"data": pack_fields(codes & 15, 4), "high": pack_fields(codes >> 4, 2)}
    else:
        planes = {"data": pack_fields(codes, element.bits)}
    planes["scales"] = exponents.byte().flatten(1)
    return planes, _stays_finite(element, element_codes(element, peaks * gains), exponents)


def encode_mx4(element: Element, groups: Tensor, rounding: Rounding) -> Encoded:
    rows, count, size = groups.shape
    peaks = groups.abs().amax(2, keepdim=True)
    exponents = _mx4_exponents(element, peaks, rounding)
    if rounding.stochastic_casting:
        # A peak that saturated could only round down.
        clipped = peaks * power_of_two(127 - exponents) > element.largest
        exponents = (exponents + clipped).clamp(max=_MX4_TOP)
    gains = power_of_two(127 - exponents)
    if rounding.stochastic_casting:
        bits = _noise(rounding.element_key, rounding.first_row, rows, count * size, groups.device)
        draws = (bits >> 8).float().view(groups.shape) * 2.0**-24
        codes = element_codes(element, groups * gains, lambda steps: steps.floor() + (steps.frac() > draws))
        highest = element_codes(element, peaks * gains, torch.ceil)
    else:
        codes, highest = (_nearest_codes(element, values * gains) for values in (groups, peaks))
    data = torch.cat([pack_fields(codes, 4), exponents.byte()], dim=2)
    return {"data": data.flatten(1)}, _stays_finite(element, highest, exponents)


def encode_nvfp4(groups: Tensor, peak: Tensor) -> Encoded:
    """`peak` is that of the whole matrix. The order of the divisions is torchao's, and decides bytes."""
    tensor_scale = divide(peak, E4M3.largest * E2M1.largest)
    wanted = in_units(divide(groups.abs().amax(2, keepdim=True), E2M1.largest), tensor_scale.expand(1, 1, 1))
    scales = element_codes(E4M3, wanted.clamp(min=2.0**-6))
    gains = divide(1.0, tensor_scale).expand(1, 1, 1) / element_values(E4M3, scales)
    # Only a matrix of zeros, or of values near float32's least, has a gain that overflows.
    codes = element_codes(E2M1, groups * torch.where(gains.isfinite(), gains, 0.0))
    planes = {
        "data": pack_fields(codes, 4).flatten(1),
        "scales": scales.flatten(1),
        "tensor_scale": tensor_scale.reshape(1, 1, 1).view(torch.uint8),
    }
    return planes, bool((tensor_scale * E4M3.largest * E2M1.largest).isfinite())


def _mx4_exponents(element: Element, peaks: Tensor, rounding: Rounding) -> Tensor:
    bits = torch.where(peaks == 0, 2.0**-126, peaks).view(torch.int32)
    step = 1 << (23 - element.mantissa_bits)
    if rounding.scale == "even":
        bits = bits + (step // 2 - 1)
    elif rounding.scale == "stochastic":
        draws = _noise(rounding.scale_key, rounding.first_row, len(peaks), peaks.shape[1], peaks.device)
        bits = bits + (draws & (step - 1)).int()[..., None]
    # FBGEMM rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
    logs = rounded_once(torch.log2, bits.clamp(max=0x7F7FFFFF).view(torch.float32))
    powers = logs.ceil() if rounding.scale == "ceil" else (logs + 0.5 if rounding.scale == "nearest" else logs).floor()
    # It subtracts the count of exponent bits, which for E3M0 is one less than the top power.
    return (powers.int() - element.exponent_bits + 127).clamp(0, _MX4_TOP)


def _nearest_codes(element: Element, values: Tensor) -> Tensor:
    """Ties go away from zero. In E3M0, FBGEMM also turns all that is under the least level into zero."""
    if element == E3M0:
        values = values * (values.abs() >= 0.25)
    return element_codes(element, values, lambda steps: steps.floor() + (steps.frac() >= 0.5))


def _noise(key: int, first_row: int, rows: int, places: int, device: torch.device) -> Tensor:
    row = torch.arange(first_row, first_row + rows, device=device)
    bits: Tensor = noise(key, row[:, None], torch.arange(places, device=device))
    return bits


def _stays_finite(element: Element, peak_codes: Tensor, exponents: Tensor) -> bool:
    """A peak near the top of float32 can round up to 2^128."""
    return bool((peak_codes.int() < (255 - exponents + element.bias) << element.mantissa_bits).all())
