"""GGML's block types in plain torch. Tensors are [element, lane...], as in encode_search."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qbench_kernels.elements import E4M3
from qbench_kernels.ggml.codebooks import iq4_values
from qbench_kernels.reference import encode_search as search
from qbench_kernels.reference.encode_elements import element_codes
from qbench_kernels.reference.encode_search import Fit, Sweep, divide, low_byte, nearest, root, signed_peak, total

# The fields of a block in order: whole numbers [byte, block], or a float16 [block].
Fields = list[Tensor]

# No fp16 scale reaches this. Far beyond it the searches overflow, and ggml stores zeros without a word.
WEIGHT_LIMIT = 2.0**30
# ggml clips NVFP4 without a word. Its limit is half a step above its largest value, 6 * 448.
_OTHER_LIMITS = {"ggml_mxfp4": 2.0**127, "ggml_nvfp4": 7 * 448, "f8_e4m3": torch.inf}

# Half-way points between the E2M1 magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)

IMPORTANCE_SWEEP = Sweep(-0.9, 0.05, 37)
PLAIN_SWEEPS = {2: Sweep(-0.5, 0.1, 16, absolute_error=True), 4: Sweep(-1.0, 0.1, 21), 5: Sweep(-0.5, 0.1, 16)}


def _blocks(weight: Tensor, size: int) -> Tensor:
    """[rows, cols] to [element, block]."""
    return weight.reshape(-1, size).T.contiguous()


def _sub_blocks(x: Tensor, size: int) -> Tensor:
    """[256, block] to [element, sub-block, block]."""
    return torch.unflatten(x, 0, (-1, size)).transpose(0, 1)


def _bit_field(codes: Tensor, *, shift: int = 0, bits: int, stride: int) -> Tensor:
    """Packs `bits` bits of each code, from bit `shift` up. Codes that share a byte lie `stride` apart."""
    parts = torch.unflatten((codes.int() >> shift) & ((1 << bits) - 1), 0, (-1, 8 // bits, stride))
    places = torch.arange(0, 8, bits, dtype=torch.int32, device=codes.device).view(-1, 1, 1)
    return (parts << places).sum(1).flatten(0, 1)


def _emphasis(x: Tensor, importance: Tensor, variance: Tensor) -> Tensor:
    return importance * root(variance + x * x)


def _reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale != 0, divide(1, scale), 0.0)


def _truncate(x: Tensor) -> Tensor:
    """A scale too small to invert leaves code 0, as x86's conversion does in ggml."""
    return torch.where(x.isfinite(), x.trunc(), 0.0)


def _q8_0(weight: Tensor, importance: Tensor | None) -> Fields:
    x = _blocks(weight, 32)
    scale = divide(x.abs().amax(0), 127)
    scaled = x * _reciprocal(scale)
    whole = scaled.trunc()
    return [scale.half(), _truncate(whole + (2 * (scaled - whole)).trunc())]  # ties away from zero


def _small_block(weight: Tensor, importance: Tensor | None, *, bits: int, affine: bool) -> Fields:
    x, top, half = _blocks(weight, 32), 2**bits - 1, 2 ** (bits - 1)
    if importance is not None:
        variance = divide(total((weight * weight).T), weight.shape[1])
        weights = _blocks(_emphasis(weight, importance, variance[:, None]), 32)
        fit = search.fit_affine(x, weights, top, IMPORTANCE_SWEEP) if affine else search.fit_symmetric(x, weights, half)
        scale, offset, codes = fit
    elif affine:
        offset, high = search.extent(x)
        scale = divide(high - offset, top)
        codes = _truncate((x - offset) * _reciprocal(scale) + 0.5).clamp(max=top)
    else:
        scale = divide(signed_peak(x), -half)
        codes = _truncate(x * _reciprocal(scale) + (half + 0.5)).clamp(max=top)
    header = [scale.half(), offset.half()] if affine else [scale.half()]
    fifth_bits = [_bit_field(codes, shift=4, bits=1, stride=1)] if bits == 5 else []
    return [*header, *fifth_bits, _bit_field(codes, bits=4, stride=16)]


def _recode(x: Tensor, found: Tensor, step: Tensor, depth: Tensor | float, low: int, high: int) -> Tensor:
    """Codes [256, block] for the scales as stored. Where a stored step is 0, the search's codes stay."""
    codes = nearest((x + depth) / step).clamp(low, high) - low
    return torch.where(step != 0, codes, found).transpose(0, 1).flatten(0, 1)


def _scale_to_peak(values: Tensor, top: int) -> Fit:
    peak = search.positive_peak(values)
    codes = torch.where(peak > 0, low_byte(nearest(divide(top, peak) * values)), 0.0)
    return Fit(divide(peak, top), torch.zeros_like(peak), codes)


def _affine_k(weight: Tensor, importance: Tensor | None, bits: int) -> tuple[Tensor, Tensor, Fit, Fit]:
    """The sub-blocks, their codes from the search, and the second-level fits of their scales and depths."""
    size, top, scale_top = (16, 3, 15) if bits == 2 else (32, 2**bits - 1, 63)
    block = _blocks(weight, 256)
    x = _sub_blocks(block, size)
    if importance is None:
        weights = x.abs() if bits == 2 else root(divide(total(x * x), size)) + x.abs()
        fit = search.fit_affine(x, weights, top, PLAIN_SWEEPS[bits])
        return x, fit.codes, _scale_to_peak(fit.scale, scale_top), _scale_to_peak(-fit.offset, scale_top)
    variance = divide((1 if bits == 2 else 2) * total(block * block), 256)
    weights = _sub_blocks(_emphasis(block, _blocks(importance, 256), variance), size)
    fit, mass = search.fit_affine(x, weights, top, IMPORTANCE_SWEEP), total(weights)
    return (
        x,
        fit.codes,
        search.fit_unsigned(fit.scale, mass, scale_top),
        search.fit_unsigned(-fit.offset, mass, scale_top),
    )


def _q2_k(weight: Tensor, importance: Tensor | None) -> Fields:
    x, found, scales, depths = _affine_k(weight, importance, 2)
    pairs = (scales.codes.int() | depths.codes.int() << 4) & 0xFF
    unit, depth_unit = scales.scale.half(), depths.scale.half()
    codes = _recode(x, found, unit.float() * (pairs & 15), depth_unit.float() * (pairs >> 4), 0, 3)
    return [pairs, _bit_field(codes, bits=2, stride=32), unit, depth_unit]


def _q4_k_or_q5_k(weight: Tensor, importance: Tensor | None, *, bits: int) -> Fields:
    x, found, scales, depths = _affine_k(weight, importance, bits)
    sixes = torch.stack([scales.codes, depths.codes]).int()  # [2, 8, block]
    if importance is None or bits == 5:
        sixes = sixes.clamp(max=63)
    heads, tails = (sixes[:, :4] | sixes[:, 4:] >> 4 << 6) & 0xFF, sixes[:, 4:] & 15
    stored = torch.cat([heads & 63, tails | heads >> 6 << 4], dim=1)
    unit, depth_unit = scales.scale.half(), depths.scale.half()
    codes = _recode(x, found, unit.float() * stored[0], depth_unit.float() * stored[1], 0, 2**bits - 1)
    fifth_bits = [_bit_field(codes, shift=4, bits=1, stride=32)] if bits == 5 else []
    header = [unit, depth_unit, heads.flatten(0, 1), tails[0] | tails[1] << 4]
    return [*header, *fifth_bits, _bit_field(codes, bits=4, stride=32)]


def _q3_k(weight: Tensor, importance: Tensor | None) -> Fields:
    block = _blocks(weight, 256)
    x = _sub_blocks(block, 16)
    if importance is None:
        fit = search.fit_by_descent(x, 4)
        peak = signed_peak(fit.scale)
        gain = divide(-32, peak)
        signed_bytes = low_byte(nearest(gain * fit.scale) + 128) - 128
        sixes = torch.where(peak != 0, signed_bytes.clamp(-32, 31) + 32, 0.0)
        unit = torch.where(peak != 0, divide(1, gain), 0.0).half()
    else:
        variance = divide(2 * total(block * block), 256)
        weights = _sub_blocks(_emphasis(block, _blocks(importance, 256), variance), 16)
        fit = search.fit_symmetric(x, weights, 4)
        scales = search.fit_symmetric(fit.scale, total(weights), 32)
        sixes, unit = scales.codes, scales.scale.half()
    codes = _recode(x, fit.codes, unit.float() * (sixes - 32), 0.0, -4, 3)
    return [
        _bit_field(codes, shift=2, bits=1, stride=32),
        _bit_field(codes, bits=2, stride=32),
        _bit_field(sixes, bits=4, stride=8),
        _bit_field(sixes, shift=4, bits=2, stride=4),
        unit,
    ]


def _q6_k(weight: Tensor, importance: Tensor | None) -> Fields:
    x = _sub_blocks(_blocks(weight, 256), 16)
    fit = search.fit_symmetric(x, x * x if importance is None else _sub_blocks(_blocks(importance, 256), 16), 32)
    peak = signed_peak(fit.scale)
    gain = divide(-128, peak)
    unit = divide(1, gain).half()
    scales = low_byte(nearest(gain * fit.scale).clamp(max=127) + 128) - 128
    codes = _recode(x, fit.codes, unit.float() * scales, 0.0, -32, 31)
    fields = [_bit_field(codes, bits=4, stride=64), _bit_field(codes, shift=4, bits=2, stride=32), scales, unit]
    return [field.masked_fill(peak.abs() < search.NEGLIGIBLE, 0) for field in fields]


def _iq4(weight: Tensor, importance: Tensor | None, *, size: int) -> Fields:
    levels = torch.tensor(iq4_values(), dtype=torch.float32, device=weight.device)
    block = _blocks(weight, size)
    variance = total(block * block) * (2 / size)
    weights = block * block if importance is None else _emphasis(block, _blocks(importance, size), variance)
    x = _sub_blocks(block, 32)
    steps = search.fit_levels(x, _sub_blocks(weights, 32), levels)
    if size == 32:
        header = [steps[0].half()]
    else:
        # The codes are chosen for the unit as it is before fp16 rounds it.
        unit = divide(-signed_peak(steps), 32)
        scales = nearest(_reciprocal(unit) * steps).clamp(-32, 31)
        steps, sixes = unit * scales, scales + 32
        header = [unit.half(), _bit_field(sixes, shift=4, bits=2, stride=1), _bit_field(sixes, bits=4, stride=1)]
    codes = search.nearest_level(_reciprocal(steps) * x, levels).transpose(0, 1).flatten(0, 1)
    return [*header, _bit_field(codes, bits=4, stride=16)]


def _ternary(weight: Tensor, size: int = 256) -> tuple[Tensor, Tensor]:
    """The codes, stored plus 1, and the scale."""
    x = _blocks(weight, size)
    scale = x.abs().amax(0)
    level = x * _reciprocal(scale).nan_to_num(posinf=0.0)  # A scale too small to invert leaves zeros.
    return 1 + (level >= 0.5).int() - (level <= -0.5).int(), scale.half()


def _tq1_0(weight: Tensor, importance: Tensor | None) -> Fields:
    codes, scale = _ternary(weight)
    runs = [codes[:160].split(32), codes[160:240].split(16), codes[240:].split(4)]
    # A byte is a base-3 fraction in 256ths, rounded up.
    numbers = torch.cat([total(torch.stack([3 ** (4 - k) * digit for k, digit in enumerate(run)])) for run in runs])
    return [(256 * numbers + 242) // 243, scale]


def _tq2_0(weight: Tensor, importance: Tensor | None) -> Fields:
    codes, scale = _ternary(weight)
    return [_bit_field(codes, bits=2, stride=32), scale]


def _q2_0(weight: Tensor, importance: Tensor | None) -> Fields:
    codes, scale = _ternary(weight, 64)
    # Here a scale too small to invert leaves code 0 in ggml. That scale is stored as 0.
    is_tiny = _reciprocal(_blocks(weight, 64).abs().amax(0)).isinf()
    return [scale, _bit_field(codes.masked_fill(is_tiny, 0), bits=2, stride=1)]


def _q1_0(weight: Tensor, importance: Tensor | None) -> Fields:
    x = _blocks(weight, 128)
    return [divide(total(x.abs()), 128).half(), _bit_field(x >= 0, bits=1, stride=1)]


def _nvfp4(weight: Tensor, importance: Tensor | None) -> Fields:
    x = _sub_blocks(_blocks(weight, 64), 16)
    exact = divide(x.abs().amax(0), 6).clamp(max=E4M3.largest)
    # ggml rounds ties up, never rounds a subnormal up to a normal number, and takes 448 for all that round to 256.
    normal = (exact.view(torch.int32) + (1 << 19) >> 20) - (120 << 3)
    stored = torch.where(exact < 2**-6, (exact * 512 + 0.5).clamp(max=7).int(), normal.masked_fill(normal >= 120, 126))
    scale = torch.where(stored < 8, stored * 2**-9, ((stored << 20) + (120 << 23)).view(torch.float32))
    codes = total(torch.stack([(x.abs() > midpoint * scale).int() for midpoint in E2M1_MIDPOINTS])) * (stored > 0)
    codes = (codes + 8 * ((x < 0) & (codes > 0))).transpose(0, 1).flatten(0, 1)
    return [stored, _bit_field(codes, bits=4, stride=8)]


def _mxfp4(weight: Tensor, importance: Tensor | None) -> Fields:
    x = _blocks(weight, 32)
    peak = x.abs().amax(0, keepdim=True)
    # ggml rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
    exponent = torch.where(peak > 0, search.rounded_once(torch.log2, peak).floor() + 125, 0.0).int()
    # A negative exponent wraps around in its byte, to a scale under which every code is 0.
    gain = torch.where(exponent < 0, 0, (254 - exponent.clamp(min=0)) << 23).view(torch.float32)
    codes = torch.bucketize(x.abs() * gain, x.new_tensor(E2M1_MIDPOINTS))  # ties toward zero
    return [exponent, _bit_field(codes + 8 * ((x < 0) & (codes > 0)), bits=4, stride=16)]


ENCODERS: dict[str, Callable[[Tensor, Tensor | None], Fields]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": partial(_q4_k_or_q5_k, bits=4),
    "q5_k": partial(_q4_k_or_q5_k, bits=5),
    "q6_k": _q6_k,
    "q4_0": partial(_small_block, bits=4, affine=False),
    "q4_1": partial(_small_block, bits=4, affine=True),
    "q5_0": partial(_small_block, bits=5, affine=False),
    "q5_1": partial(_small_block, bits=5, affine=True),
    "q8_0": _q8_0,
    "iq4_xs": partial(_iq4, size=256),
    "iq4_nl": partial(_iq4, size=32),
    "tq1_0": _tq1_0,
    "tq2_0": _tq2_0,
    "ggml_mxfp4": _mxfp4,
    "ggml_nvfp4": _nvfp4,
    "q1_0": _q1_0,
    "q2_0": _q2_0,
    "f8_e4m3": lambda weight, _: [element_codes(E4M3, _blocks(weight, 1))],
}


def encode_ggml(kind: str, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, bool]:
    """The blocks, uint8 [rows, row bytes], and whether the weights were in range and every scale is finite."""
    fields = ENCODERS[kind](weight, None if importance is None else importance.expand_as(weight))
    finite = all(field.isfinite().all() for field in fields if field.dtype == torch.float16)
    columns = [
        field.view(torch.uint8).view(-1, 2) if field.dtype == torch.float16 else (field.int() & 0xFF).byte().T
        for field in fields
    ]
    limit = _OTHER_LIMITS.get(kind, WEIGHT_LIMIT)
    return torch.cat(columns, dim=1).view(len(weight), -1), finite and bool(weight.abs().max() < limit)
