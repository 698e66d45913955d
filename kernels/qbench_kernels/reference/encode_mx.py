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
    exponents = ocp_exponents(element, peaks, rule)
    gains = ocp_gains(exponents, rule)
    planes = code_planes(element, element_codes(element, groups * gains).flatten(1))
    planes["scales"] = exponents.byte().flatten(1)
    return planes, _stays_finite(element, element_codes(element, peaks * gains), exponents)


def ocp_exponents(element: Element, peaks: Tensor, rule: str | None) -> Tensor:
    if rule == "rceil":
        # torchao takes the logarithm in float32.
        return rounded_once(torch.log2, divide(peaks, element.largest)).ceil().clamp(min=-127).int() + 127
    carry = 0x7FFFFF if rule == "ceil" else 1 << (22 - element.mantissa_bits) if rule == "even" else 0
    return (((peaks.view(torch.int32) + carry) >> 23) - element.top_power).clamp(min=0)


def ocp_gains(exponents: Tensor, rule: str | None) -> Tensor:
    """What a block is multiplied by. Where it stores 2^-127, torchao divides by 2^-126, or under rceil not at all."""
    if rule == "rceil":
        return torch.where(exponents == 0, 1.0, power_of_two(127 - exponents))
    return power_of_two(127 - exponents.clamp(min=1))


def code_planes(element: Element, codes: Tensor) -> dict[str, Tensor]:
    if element.bits == 6:
        return {"data": pack_fields(codes & 15, 4), "high": pack_fields(codes >> 4, 2)}
    return {"data": pack_fields(codes, element.bits)}


def encode_mx4(element: Element, groups: Tensor, rounding: Rounding) -> Encoded:
    peaks = groups.abs().amax(2, keepdim=True)
    exponents = mx4_exponents(element, peaks, rounding)
    gains = power_of_two(127 - exponents)
    codes = mx4_codes(element, (groups * gains).flatten(1), rounding).view(groups.shape)
    if rounding.stochastic_casting:
        highest = element_codes(element, peaks * gains, torch.ceil)
    else:
        highest = _nearest_codes(element, peaks * gains)
    data = torch.cat([pack_fields(codes, 4), exponents.byte()], dim=2)
    return {"data": data.flatten(1)}, _stays_finite(element, highest, exponents)


def mx4_codes(element: Element, scaled: Tensor, rounding: Rounding, first_column: int = 0) -> Tensor:
    """The uint8 codes of scaled weights [rows, cols]."""
    if not rounding.stochastic_casting:
        return _nearest_codes(element, scaled)
    columns = torch.arange(first_column, first_column + scaled.shape[1], device=scaled.device)
    draws = (_noise(rounding.element_key, rounding.first_row, len(scaled), columns) >> 8).float() * 2.0**-24
    return element_codes(element, scaled, lambda steps: steps.floor() + (steps.frac() > draws))


def encode_nvfp4(groups: Tensor, peak: Tensor) -> Encoded:
    """`peak` is that of the whole matrix. The order of the divisions is torchao's, and decides bytes."""
    tensor_scale = nvfp4_tensor_scale(peak).reshape(1, 1, 1)
    scales = nvfp4_scale_codes(divide(groups.abs().amax(2, keepdim=True), E2M1.largest), tensor_scale)
    codes = element_codes(E2M1, groups * nvfp4_gains(element_values(E4M3, scales), tensor_scale))
    planes = {
        "data": pack_fields(codes, 4).flatten(1),
        "scales": scales.flatten(1),
        "tensor_scale": tensor_scale.view(torch.uint8),
    }
    return planes, bool((tensor_scale * E4M3.largest * E2M1.largest).isfinite())


def nvfp4_tensor_scale(peak: Tensor) -> Tensor:
    return divide(peak, E4M3.largest * E2M1.largest)


def nvfp4_scale_codes(steps: Tensor, tensor_scale: Tensor) -> Tensor:
    """The E4M3 codes that, times the tensor's scale, come nearest to `steps`."""
    return element_codes(E4M3, in_units(steps, tensor_scale).clamp(min=2.0**-6))


def nvfp4_gains(scales: Tensor, tensor_scale: Tensor) -> Tensor:
    gains = divide(1.0, tensor_scale) / scales
    # Only a matrix of zeros, or of values near float32's least, has a gain that overflows.
    return torch.where(gains.isfinite(), gains, 0.0)


def mx4_exponents(element: Element, peaks: Tensor, rounding: Rounding) -> Tensor:
    """The exponent bytes, as int32, for peaks [rows, groups, 1]."""
    bits = torch.where(peaks == 0, 2.0**-126, peaks).view(torch.int32)
    step = 1 << (23 - element.mantissa_bits)
    if rounding.scale == "even":
        bits = bits + (step // 2 - 1)
    elif rounding.scale == "stochastic":
        places = torch.arange(peaks.shape[1], device=peaks.device)
        draws = _noise(rounding.scale_key, rounding.first_row, len(peaks), places)
        bits = bits + (draws & (step - 1)).int()[..., None]
    # FBGEMM rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
    logs = rounded_once(torch.log2, bits.clamp(max=0x7F7FFFFF).view(torch.float32))
    powers = logs.ceil() if rounding.scale == "ceil" else (logs + 0.5 if rounding.scale == "nearest" else logs).floor()
    # It subtracts the count of exponent bits, which for E3M0 is one less than the top power.
    exponents = (powers.int() - element.exponent_bits + 127).clamp(0, _MX4_TOP)
    if not rounding.stochastic_casting:
        return exponents
    # A peak that saturated could only round down.
    return (exponents + (peaks * power_of_two(127 - exponents) > element.largest)).clamp(max=_MX4_TOP)


def _nearest_codes(element: Element, values: Tensor) -> Tensor:
    """Ties go away from zero. In E3M0, FBGEMM also turns all that is under the least level into zero."""
    if element == E3M0:
        values = values * (values.abs() >= 0.25)
    return element_codes(element, values, lambda steps: steps.floor() + (steps.frac() >= 0.5))


def _noise(key: int, first_row: int, rows: int, places: Tensor) -> Tensor:
    row = torch.arange(first_row, first_row + rows, device=places.device)
    bits: Tensor = noise(key, row[:, None], places)
    return bits


def _stays_finite(element: Element, peak_codes: Tensor, exponents: Tensor) -> bool:
    """A peak near the top of float32 can round up to 2^128."""
    return bool((peak_codes.int() < (255 - exponents + element.bias) << element.mantissa_bits).all())
