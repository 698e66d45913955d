"""Rounds activations along their last axis, and stores them as rows of bytes. Plain torch, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbench_kernels.reference.decode import element_values
from qbench_kernels.reference.encode_elements import element_codes, in_units, pack_fields, power_of_two
from qbench_kernels.reference.encode_search import divide
from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.grids.floating import nearest_float

_MANTISSA = 23  # float32's bits


class Scales(NamedTuple):
    """Scales and zero points, each float32 [..., groups]. A value is (code - zero) * scale."""

    scale: Tensor
    zero: Tensor | None


def group_count(width: int, format: ActivationFormat) -> int:
    return -(-width // (format.tile.cols or max(width, 1)))


def in_groups(x: Tensor, format: ActivationFormat) -> Tensor:
    """Splits x into float32 [..., groups, size]. Zeros fill a short last group, and change no scale."""
    width = x.shape[-1]
    size = min(format.tile.cols or width, width)
    wide = x.float()
    return torch.unflatten(pad(wide, (0, -width % size)) if width % size else wide, -1, (-1, size))


def joined(groups: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float16:  # A code can stand for a little more than the largest input.
        groups = groups.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return groups.flatten(-2)[..., :width].to(dtype).contiguous()


def range_scales(low: Tensor, high: Tensor, format: ActivationFormat) -> Scales:
    if format.symmetric:
        return Scales(divide(torch.maximum(low.abs(), high.abs()), format.steps), None)
    low = low.clamp(max=0)
    scale = divide(high.clamp(min=0) - low, format.steps)
    return Scales(scale, in_units(-low, scale).detach().round().clamp(*format.code_range))


def own_scales(groups: Tensor, format: ActivationFormat) -> Scales:
    """Each group's dynamic scale. A group that holds NaN or Inf gets one that turns all of it into NaN."""
    if not format.symmetric:
        return range_scales(groups.amin(-1), groups.amax(-1), format)
    peaks = groups.abs().amax(-1)
    if format.rule is None:
        return Scales(divide(peaks, format.steps), None)
    return Scales(torch.where(peaks.isfinite(), _shared_power(peaks, format), torch.nan), None)


def codes_of(groups: Tensor, scales: Scales, format: ActivationFormat) -> Tensor:
    """Float32 numbers on the format's grid. They saturate, and ties go to even."""
    units = in_units(groups, scales.scale[..., None])
    if format.element:
        return nearest_float(units, format.element)
    codes = units.round()
    return (codes if scales.zero is None else codes + scales.zero[..., None]).clamp(*format.code_range)


def values_of(codes: Tensor, scales: Scales) -> Tensor:
    return (codes if scales.zero is None else codes - scales.zero[..., None]) * scales.scale[..., None]


def rounded(x: Tensor, format: ActivationFormat, static: Scales | None = None) -> Tensor:
    """The values that x's codes stand for. The gradient passes straight through, except where a static range clips.

    A static scale gets the gradient of learned step size quantization.
    """
    groups = in_groups(x, format)
    fixed = groups.detach()
    scales = own_scales(fixed, format) if static is None else Scales(static.scale.detach(), static.zero)
    codes = codes_of(fixed, scales, format)
    values = values_of(codes, scales)
    if torch.is_grad_enabled() and static is None and x.requires_grad:
        values = values + (groups - fixed)
    elif torch.is_grad_enabled() and static is not None and (x.requires_grad or static.scale.requires_grad):
        zero = 0 if static.zero is None else static.zero[..., None]
        units, (lowest, highest) = in_units(fixed, scales.scale[..., None]), format.code_range
        inside = (units + zero >= lowest - 0.5) & (units + zero <= highest + 0.5)
        soft = torch.where(inside, groups, 0) + static.scale[..., None] * (codes - zero - torch.where(inside, units, 0))
        values = values + (soft - soft.detach())
    return joined(values, x.shape[-1], x.dtype)


def to_bytes(x: Tensor, format: ActivationFormat, static: Scales | None = None) -> Tensor:
    """uint8 [..., n]: each row's codes, then its own scales and zero points unless they are static."""
    groups = in_groups(x.detach(), format)
    scales = own_scales(groups, format) if static is None else static
    codes = codes_of(groups, scales, format).flatten(-2)[..., : x.shape[-1]].detach()
    fields = element_codes(format.element, codes) if format.element else (codes - format.code_range[0]).byte()
    parts = [pack_fields(fields >> shift & (1 << bits) - 1, bits) for bits, shift in _planes(format)]
    if static is None and format.rule:
        parts.append((scales.scale.view(torch.int32) >> _MANTISSA).byte())
    elif static is None:
        parts.append(_dense(scales.scale).view(torch.uint8))
        parts += [] if scales.zero is None else [scales.zero.byte()]
    return torch.cat(parts, -1)


def from_bytes(
    rows: Tensor, width: int, dtype: torch.dtype, format: ActivationFormat, static: Scales | None = None
) -> Tensor:
    """What `rounded` gives for the values that `to_bytes` stored. Rows of zero bytes give finite values."""
    start, planes = 0, []
    for bits, shift in _planes(format):
        count = -(-width * bits // 8)
        plane = _fields(rows[..., start : start + count], bits)[..., :width]
        planes.append(plane << shift if shift else plane)
        start += count
    fields = sum(planes[1:], planes[0])
    codes = element_values(format.element, fields) if format.element else fields.float() + format.code_range[0]
    scales, tail = static, rows[..., start:]
    if scales is None and format.rule:
        scales = Scales(torch.where(tail == 255, torch.nan, (tail.int() << _MANTISSA).view(torch.float32)), None)
    elif scales is None:
        end = 4 * group_count(width, format)
        zero = None if format.symmetric else tail[..., end:].float()
        scales = Scales(_dense(tail[..., :end]).view(torch.float32), zero)
    return joined(values_of(in_groups(codes, format), scales), width, dtype)


def _shared_power(peaks: Tensor, format: ActivationFormat) -> Tensor:
    """The MX scale of each peak. A number is added to its mantissa that carries exactly when the rule rounds up."""
    element, up = format.element, (1 << _MANTISSA) - 1
    assert element is not None
    if format.rule == "rceil":
        exponents = (divide(peaks, element.largest).view(torch.int32) + up) >> _MANTISSA
    else:
        carry = {"ceil": up, "even": 1 << (_MANTISSA - 1 - element.mantissa_bits)}.get(str(format.rule), 0)
        exponents = ((peaks.view(torch.int32) + carry) >> _MANTISSA) - element.top_power
    return power_of_two(exponents.clamp(1, 254) - 127)


def _planes(format: ActivationFormat) -> list[tuple[int, int]]:
    """A code is cut into fields of 8, 4, 2 or 1 bits, which fill bytes evenly. Each is (bits, shift)."""
    return [(bits, format.bits & (bits - 1)) for bits in (8, 4, 2, 1) if format.bits & bits]


def _fields(plane: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return plane
    return torch.stack([plane >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def _dense(x: Tensor) -> Tensor:
    """A copy that can be viewed as another dtype. `contiguous` keeps odd strides and offsets on axes of length 1."""
    return x.new_empty(x.shape).copy_(x)
