"""Encoders of the layouts in which a short run of a row shares a scale: int4, the MX layouts and nvfp4.

A program takes DOWN rows by ACROSS groups, as a tile with one group on each line. A line holds PART values, a power of
two; a longer group is read twice, a part at a time.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.gpu.encoding.encode_bytes import bits_and_top
from qbench_kernels.gpu.encoding.minifloat import (
    INFINITY_BITS,
    as_bits,
    as_float,
    divided,
    in_units,
    minifloat_codes,
    nearest_integer,
    scale_of,
    size_bits,
    widened,
)
from qbench_kernels.layouts import Layout
from qbench_kernels.rounding import Rounding

# FBGEMM stores no exponent byte above this.
MX4_TOP = tl.constexpr(252)
_DOWN = 8
_TILE_COLS = 512


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def noise(key: tl.tensor, row: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`rounding.noise`, as uint32."""
    return _scramble(_scramble(row.to(tl.uint32) ^ key.to(tl.uint32)) + place.to(tl.uint32))


@triton.jit
def gain_of(exponent: tl.tensor) -> tl.tensor:
    """What undoes the scale of an exponent byte up to 253."""
    return as_float((254 - exponent) << 23)


@triton.jit
def whole_log2(bits: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """log2 of a normal float32, rounded first to float32 as the peers do, and then to a whole number by RULE.

    The first rounding matters only next to the one significand at which the answer steps up. There the tangent is
    as good as the logarithm, and elsewhere it need only stay on the same side.
    """
    power = ((bits >> 23) - 127).to(tl.float32)
    significand = as_float((bits & 0x7FFFFF) | (127 << 23))
    if RULE == "ceil":
        whole = tl.ceil(power + tl.minimum((significand - 1.0) * 1.4426950408889634, 0.5))
    elif RULE == "nearest":
        from_root = (significand - 1.4142135381698608) - 2.4203234208957938e-08  # the root of 2, in two parts
        whole = tl.floor(((power + 0.5) + from_root * 1.0201394465967895) + 0.5)
    else:
        whole = tl.floor((power + 1.0) + (significand - 2.0) * 0.7213475204444817)
    return whole.to(tl.int32)


@triton.jit
def mx4_exponent(
    peak: tl.tensor, draws: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """FBGEMM's rules, on a peak's bits. A subnormal peak's logarithm is not exact, but gives 0 all the same."""
    step: tl.constexpr = 1 << (23 - MANTISSA)
    if RULE == "even":
        peak += step // 2 - 1
    elif RULE == "stochastic":
        peak += draws.to(tl.int32) & (step - 1)
    power = whole_log2(tl.minimum(peak, 0x7F7FFFFF), RULE)
    return tl.minimum(tl.maximum(power + (127 - EXPONENT), 0), MX4_TOP)


@triton.jit
def ocp_exponent(
    peak: tl.tensor, MANTISSA: tl.constexpr, TOP: tl.constexpr, TOP_POWER: tl.constexpr, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """torchao's rules, on a peak's bits: the exponent byte, and what the group is multiplied by."""
    if RULE == "rceil":
        ratio = divided(as_float(peak), TOP)
        subnormal = as_bits(ratio) < (1 << 23)
        power = whole_log2(as_bits(ratio * tl.where(subnormal, 16.0, 1.0)), "ceil") - tl.where(subnormal, 4, 0)
        exponent = tl.maximum(power + 127, 0)
        gain = tl.where(exponent == 0, 1.0, gain_of(exponent))
    else:
        if RULE == "ceil":
            peak += 0x7FFFFF
        elif RULE == "even":
            peak += 1 << (22 - MANTISSA)
        exponent = tl.maximum((peak >> 23) - TOP_POWER, 0)
        gain = gain_of(tl.maximum(exponent, 1))
    return exponent, gain


@triton.jit
def _lines(groups: int, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row of each line of this program's tile, and its group's number in that row: int64 [DOWN * ACROSS, 1]."""
    tiles = tl.cdiv(groups, ACROSS)
    line = tl.arange(0, DOWN * ACROSS)[:, None]
    row = (tl.program_id(0) // tiles).to(tl.int64) * DOWN + line // ACROSS
    return row, (tl.program_id(0) % tiles).to(tl.int64) * ACROSS + line % ACROSS


@triton.jit
def _load_part(
    values: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    start: int,
    rows: int,
    cols: int,
    GROUP: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:
    """float32 [lines, PART], from `start` in each group, and zeros past the end of a group or a row."""
    place = start + tl.arange(0, PART)[None, :]
    col = group * GROUP + place
    inside = (row < rows) & (col < cols)
    if GROUP % PART != 0:
        inside &= place < GROUP
    return widened(tl.load(values + row * cols + col, inside, other=0.0))


@triton.jit
def _paired(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each two neighbours along a line as one number, with the first in the low BITS."""
    first, second = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
    return first | (second << BITS)


@triton.jit
def _store_bytes(starts: tl.tensor, codes: tl.tensor, live: tl.tensor) -> None:
    tl.store(starts + tl.arange(0, codes.shape[1])[None, :], codes.to(tl.uint8), live)


@triton.jit
def _store_part(
    starts: tl.tensor, codes: tl.tensor, live: tl.tensor, start: int, GROUP: tl.constexpr, PART: tl.constexpr
) -> None:
    """Stores four-bit codes, which are from `start` in each group."""
    if GROUP % PART != 0:
        live &= tl.arange(0, PART // 2)[None, :] < (GROUP - start) // 2
    _store_bytes(starts + start // 2, _paired(codes, 4), live)


@triton.jit
def _report(fault: tl.tensor, faulty: tl.tensor) -> None:
    if tl.max(faulty.to(tl.int32)) != 0:
        tl.store(fault, 1)


@triton.jit
def _overflows(code: tl.tensor, exponent: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Whether a positive code stands for 2^128 or more under this exponent byte."""
    return code >= (254 + (1 << (EXPONENT - 1)) - exponent) << MANTISSA


@triton.jit(do_not_specialize=["rows", "groups"])
def _int4(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    fault: tl.tensor,
    rows: int,
    cols: int,
    groups: int,
    GROUP: tl.constexpr,
    PART: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row, group = _lines(groups, DOWN, ACROSS)
    live, number = (row < rows) & (group < groups), row * groups + group
    # As signed integers the bits sort the positive values, and as unsigned ones the negative. Neither loses a NaN.
    x = _load_part(values, row, group, 0, rows, cols, GROUP, PART)
    signed, unsigned = as_bits(x), x.to(tl.uint32, bitcast=True)
    for start in range(PART, GROUP, PART):
        more = _load_part(values, row, group, start, rows, cols, GROUP, PART)
        signed, unsigned = tl.maximum(signed, as_bits(more)), tl.maximum(unsigned, more.to(tl.uint32, bitcast=True))
    above = as_float(tl.maximum(tl.max(signed, 1, keep_dims=True), 0))
    below = as_float(tl.maximum(as_bits(tl.max(unsigned, 1, keep_dims=True)) ^ -0x80000000, 0))

    stored = divided(above + below, 15.0).to(tl.float16)
    scale = stored.to(tl.float32)
    zero = tl.minimum(nearest_integer(in_units(below, scale)), 15)
    for start in range(0, GROUP, PART):
        part = x if GROUP <= PART else _load_part(values, row, group, start, rows, cols, GROUP, PART)
        codes = tl.minimum(tl.maximum(nearest_integer(in_units(part, scale)) + zero, 0), 15)
        _store_part(data + number * (GROUP // 2), codes, live, start, GROUP, PART)
    tl.store(scales + number, stored, live)

    pair_row, pair = _lines((groups + 1) // 2, DOWN, ACROSS // 2)
    pairs = _paired(tl.reshape(zero, (DOWN * ACROSS // 2, 2)), 4)
    _store_bytes(zeros + pair_row * ((groups + 1) // 2) + pair, pairs, (pair_row < rows) & (2 * pair < groups))
    _report(fault, size_bits(scale) >= INFINITY_BITS)


@triton.jit(do_not_specialize=["rows", "groups", "first_row", "scale_key", "element_key"])
def _mx4(
    values: tl.tensor,
    data: tl.tensor,
    fault: tl.tensor,
    rows: int,
    cols: int,
    groups: int,
    first_row: int,
    scale_key: int,
    element_key: int,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    RULE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GROUP: tl.constexpr,
    PART: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row, group = _lines(groups, DOWN, ACROSS)
    live, starts = (row < rows) & (group < groups), data + (row * groups + group) * (GROUP // 2 + 1)
    x = _load_part(values, row, group, 0, rows, cols, GROUP, PART)
    sizes = size_bits(x)
    for start in range(PART, GROUP, PART):
        sizes = tl.maximum(sizes, size_bits(_load_part(values, row, group, start, rows, cols, GROUP, PART)))
    peak = tl.max(sizes, 1, keep_dims=True)

    exponent = mx4_exponent(peak, noise(scale_key, first_row + row, group), EXPONENT, MANTISSA, RULE)
    if STOCHASTIC:
        # A peak that saturated could only round down.
        exponent = tl.minimum(exponent + (as_float(peak) * gain_of(exponent) > TOP).to(tl.int32), MX4_TOP)
    gain = gain_of(exponent)
    for start in range(0, GROUP, PART):
        units = gain * (x if GROUP <= PART else _load_part(values, row, group, start, rows, cols, GROUP, PART))
        if STOCHASTIC:
            bits = noise(element_key, first_row + row, group * GROUP + start + tl.arange(0, PART)[None, :])
            codes = minifloat_codes(units, EXPONENT, MANTISSA, TOP, draws=(bits >> 8).to(tl.float32) * 2.0**-24)
        else:
            if MANTISSA == 0:
                # FBGEMM turns all that is under E3M0's least level into zero.
                units *= tl.where(tl.abs(units) >= 0.25, 1.0, 0.0)
            codes = minifloat_codes(units, EXPONENT, MANTISSA, TOP, TIES_AWAY=True)
        _store_part(starts, codes, live, start, GROUP, PART)
    tl.store(starts + GROUP // 2, exponent.to(tl.uint8), live)

    if STOCHASTIC:
        highest = minifloat_codes(as_float(peak) * gain, EXPONENT, MANTISSA, TOP, draws=tl.zeros_like(gain))
    else:
        highest = minifloat_codes(as_float(peak) * gain, EXPONENT, MANTISSA, TOP, TIES_AWAY=True)
    _report(fault, (peak >= INFINITY_BITS) | _overflows(highest, exponent, EXPONENT, MANTISSA))


@triton.jit(do_not_specialize=["rows", "groups"])
def _ocp(
    values: tl.tensor,
    data: tl.tensor,
    high: tl.tensor | None,
    scales: tl.tensor,
    fault: tl.tensor,
    rows: int,
    cols: int,
    groups: int,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    TOP_POWER: tl.constexpr,
    RULE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row, group = _lines(groups, DOWN, ACROSS)
    live, number = (row < rows) & (group < groups), row * groups + group
    x = _load_part(values, row, group, 0, rows, cols, 32, 32)
    peak = tl.max(size_bits(x), 1, keep_dims=True)
    exponent, gain = ocp_exponent(peak, MANTISSA, TOP, TOP_POWER, RULE)
    codes = minifloat_codes(x * gain, EXPONENT, MANTISSA, TOP)
    if EXPONENT + MANTISSA == 7:
        _store_bytes(data + number * 32, codes, live)
    elif high is None:
        _store_bytes(data + number * 16, _paired(codes, 4), live)
    else:
        _store_bytes(data + number * 16, _paired(codes & 15, 4), live)
        _store_bytes(high + number * 8, _paired(_paired(codes >> 4, 2), 4), live)
    tl.store(scales + number, exponent.to(tl.uint8), live)
    highest = minifloat_codes(as_float(peak) * gain, EXPONENT, MANTISSA, TOP)
    _report(fault, (peak >= INFINITY_BITS) | _overflows(highest, exponent, EXPONENT, MANTISSA))


@triton.jit(do_not_specialize=["rows", "groups"], do_not_specialize_on_alignment=["tensor_scale", "peak"])
def _nvfp4(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    peak: tl.tensor,
    rows: int,
    cols: int,
    groups: int,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row, group = _lines(groups, DOWN, ACROSS)
    live, number = (row < rows) & (group < groups), row * groups + group
    x = _load_part(values, row, group, 0, rows, cols, 16, 16)
    outer = scale_of(tl.load(peak + tl.zeros((1, 1), tl.int32)), 448.0 * 6.0)
    if tl.program_id(0) == 0:
        tl.store(tensor_scale + tl.zeros((1, 1), tl.int32), outer)
    wanted = in_units(divided(as_float(tl.max(size_bits(x), 1, keep_dims=True)), 6.0), outer)
    scale = minifloat_codes(tl.maximum(wanted, 0.015625), 4, 3, 448.0)
    inverse = tl.broadcast_to(in_units(tl.full((1, 1), 1.0, tl.float32), outer), scale.shape)
    gain = tl.div_rn(inverse, as_float((scale + (120 << 3)) << 20))
    codes = minifloat_codes(x * tl.where(size_bits(gain) < INFINITY_BITS, gain, 0.0), 2, 1, 6.0)
    _store_bytes(data + number * 8, _paired(codes, 4), live)
    tl.store(scales + number, scale.to(tl.uint8), live)


def launch(
    layout: Layout, rounding: Rounding, values: Tensor, planes: Mapping[str, Tensor], peak: Tensor | None, fault: Tensor
) -> None:
    """Fills the planes of contiguous values [rows, cols].

    `fault`, one int32, is set if a value or a stored number is not finite. In nvfp4 the tensor's scale tells instead.
    """
    rows, cols = values.shape
    groups = -(-cols // layout.block)
    part = min(triton.next_power_of_2(layout.block), _TILE_COLS // 2)
    across = _TILE_COLS // part
    sizes, data = (rows, cols, groups), planes["data"]
    arguments: tuple[object, ...]
    match layout.family:
        case "int4":
            kernel, scales = _int4, planes["scales"].view(torch.float16)
            arguments = (scales, planes["zeros"], fault, *sizes, layout.block, part)
        case "mx4":
            words = map(_as_int32, (rounding.first_row, rounding.scale_key, rounding.element_key))
            choices = (*bits_and_top(layout), rounding.scale, rounding.stochastic_casting)
            kernel, arguments = _mx4, (fault, *sizes, *words, *choices, layout.block, part)
        case "ocp":
            element = (*bits_and_top(layout), layout.element.top_power)
            kernel, arguments = _ocp, (planes.get("high"), planes["scales"], fault, *sizes, *element, rounding.scale)
        case _:
            kernel, arguments = _nvfp4, (planes["scales"], planes["tensor_scale"].view(torch.float32), peak, *sizes)
    programs = -(-rows // _DOWN) * -(-groups // across)
    kernel[(programs,)](values, data, *arguments, _DOWN, across, enable_fp_fusion=False)


def _as_int32(word: int) -> int:
    """The same low 32 bits. Triton would compile the kernel again for a number that needs a wider type."""
    return (word + 2**31) % 2**32 - 2**31
