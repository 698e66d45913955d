"""Tile decoders for the layouts that are not GGML's. `tiles.py` says what a decoder takes and gives.

`qbench_kernels/integers.py` describes the planes of the integers of 2 to 8 bits.
"""

import triton
import triton.language as tl

from qbench_kernels.gpu.decoding.elements import (
    e4m3,
    e4m3_pair,
    e8m0,
    fine_floats,
    gain,
    nibble_floats,
    raised,
    signed_bytes,
    small_floats,
    upper_halves,
)
from qbench_kernels.gpu.decoding.loads import line_of, load_half, load_scalar, load_words
from qbench_kernels.gpu.decoding.tiles import first_column, floats, integers, twice
from qbench_kernels.gpu.registers import (
    as_float,
    byte_fields,
    concatenate,
    interleave,
    join4,
    pick_bytes,
    shifted,
    split4,
    word,
)


@triton.jit
def _byte_values(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, ELEMENT: tl.constexpr
) -> tl.tensor:
    words = load_words(line_of(weight[0], row, weight[3]), unit * 32, 8, ALIGN)
    return _as_elements(words, ELEMENT)


@triton.jit
def _as_elements(words: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if ELEMENT == "int8":
        values = signed_bytes(words)
    elif ELEMENT == "e4m3":
        values = e4m3(words)
    else:
        values = upper_halves(words)
    return values


@triton.jit
def _float_at(plane: tl.tensor, index: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return as_float(load_scalar(line_of(plane, index, 4), tl.zeros_like(index), 4, ALIGN))


@triton.jit
def per_channel(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    """Here and in the next three, OPTION is the element: "int8", "e4m3" or "e5m2"."""
    return floats(_byte_values(weight, row, unit, ALIGN, OPTION), 1.0, twice(_float_at(weight[1], row, ALIGN)))


@triton.jit
def per_channel_apart(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    """With a GAP of 64. With one of 16, each of a thread's two loads takes half of every 32-byte sector."""
    line, at = line_of(weight[0], row, weight[3]), first_column(unit, 64)
    words = concatenate(load_words(line, at, 4, ALIGN), load_words(line, at + 64, 4, ALIGN))
    return floats(_as_elements(words, OPTION), 1.0, twice(_float_at(weight[1], row, ALIGN)))


@triton.jit
def per_tensor(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    scale = _float_at(weight[1], row.to(tl.int32) // weight[4], ALIGN)
    return floats(_byte_values(weight, row, unit, ALIGN, OPTION), 1.0, twice(scale))


@triton.jit
def per_block(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    _, scales, _, cols, height = weight
    row = row.to(tl.int32)
    band = row // height * ((height + 127) // 128) + row % height // 128
    scale = as_float(load_scalar(line_of(scales, band, (cols + 127) // 128 * 4), unit // 4 * 4, 4, ALIGN))
    return floats(_byte_values(weight, row, unit, ALIGN, OPTION), 1.0, twice(scale))


@triton.jit
def _mx_scale(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return twice(e8m0(load_scalar(line_of(weight[1], row, weight[3] // 32), unit, 1, ALIGN)))


@triton.jit
def mxfp8(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    return floats(_byte_values(weight, row, unit, ALIGN, OPTION), 1.0, _mx_scale(weight, row, unit, ALIGN))


@triton.jit
def _nibble_words(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return load_words(line_of(weight[0], row, weight[3] // 2), unit * 16, 4, ALIGN)


@triton.jit
def mxfp4(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    values = nibble_floats(_nibble_words(weight, row, unit, ALIGN), 2)
    return floats(values, gain(2), _mx_scale(weight, row, unit, ALIGN))


@triton.jit
def mxfp6(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    """OPTION is the number of exponent bits."""
    low, line = _nibble_words(weight, row, unit, ALIGN), line_of(weight[2], row, weight[3] // 4)
    first, second = load_scalar(line, unit * 8, 4, ALIGN), load_scalar(line, unit * 8 + 4, 4, ALIGN)
    # Each byte of `high` is to hold the top bits of the two codes in the same byte of `low`.
    pairs = join4(first, first >> 16, second, second >> 16)
    high = pick_bytes(pairs, pairs >> 4, word(0x5140))
    even, odd = (
        byte_fields(low, 0, 4, 0) | byte_fields(high, 0, 2, 4),
        byte_fields(low, 4, 4, 0) | byte_fields(high, 2, 2, 4),
    )
    if OPTION == 2:
        values = interleave(fine_floats(even, 6), fine_floats(odd, 6))
    else:
        values = interleave(small_floats(even, 0, 3, 2), small_floats(odd, 0, 3, 2))
    return floats(values, gain(OPTION), _mx_scale(weight, row, unit, ALIGN))


@triton.jit
def nvfp4(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    scales = e4m3_pair(load_scalar(line_of(weight[1], row, weight[3] // 16), unit * 2, 2, ALIGN))
    overall = _float_at(weight[2], row.to(tl.int32) // weight[4], ALIGN)
    return floats(nibble_floats(_nibble_words(weight, row, unit, ALIGN), 2), gain(2), scales * overall[:, None])


@triton.jit
def _int4_scale(
    weight: tl.tuple, row: tl.tensor, group: tl.tensor, ALIGN: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """A group's scale, and its zero point as `raised` would give it."""
    groups = weight[3] // GROUP
    zero = load_scalar(line_of(weight[2], row, (groups + 1) // 2), group >> 1, 1, ALIGN) << 19 - (group & 1) * 4
    return load_half(line_of(weight[1], row, 2 * groups), 2 * group, ALIGN), as_float(zero & 0x780000 | 0x41800000)


@triton.jit
def int4(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    """OPTION is the group."""
    words = _nibble_words(weight, row, unit, ALIGN)
    codes = interleave(raised(byte_fields(words, 0, 4, 3), 4), raised(byte_fields(words, 4, 4, 3), 4))
    if OPTION % 32 == 0:
        scale, zero = _int4_scale(weight, row, unit // (OPTION // 32), ALIGN, OPTION)
        tile = integers(codes, twice(zero), twice(scale), 0.0)
    elif OPTION % 16 == 0:
        scale, zero = _int4_scale(weight, row, 2 * unit // (OPTION // 16), ALIGN, OPTION)
        next_scale, next_zero = _int4_scale(weight, row, (2 * unit + 1) // (OPTION // 16), ALIGN, OPTION)
        tile = integers(codes, tl.join(zero, next_zero), tl.join(scale, next_scale), 0.0)
    else:
        groups = (unit[:, None] * 32 + tl.arange(0, 32)[None, :]) // OPTION
        scales, zeros = _int4_scale(weight, row[:, None], groups, ALIGN, OPTION)
        tile = floats((codes - zeros) * scales, 1.0, 1.0)
    return tile


@triton.jit
def _mx4(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, GROUP: tl.constexpr, EXPONENT: tl.constexpr
) -> tl.tuple:
    BYTES: tl.constexpr = GROUP // 2 + 1
    line = line_of(weight[0], row, (weight[3] + GROUP - 1) // GROUP * BYTES)
    if GROUP % 32 == 0:
        group = unit // (GROUP // 32)
        values = nibble_floats(load_words(line, unit * 16 + group, 4, ALIGN), EXPONENT)
        tile = floats(values, gain(EXPONENT), twice(e8m0(load_scalar(line, group * BYTES + GROUP // 2, 1, ALIGN))))
    else:
        starts = unit[:, None] * 16 + 4 * tl.arange(0, 4)[None, :]
        wide, words = (line[0][:, None], line[1]), tl.zeros_like(starts)
        for i in tl.static_range(4):
            words |= load_scalar(wide, starts + i + (starts + i) // (GROUP // 2), 1, ALIGN) << 8 * i
        groups = (unit[:, None] * 32 + tl.arange(0, 32)[None, :]) // GROUP
        scales = e8m0(load_scalar(wide, groups * BYTES + GROUP // 2, 1, ALIGN))
        tile = floats(nibble_floats(words, EXPONENT) * gain(EXPONENT) * scales, 1.0, 1.0)
    return tile


@triton.jit
def mx4(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    """Here and in the next, OPTION is the group."""
    return _mx4(weight, row, unit, ALIGN, OPTION, 2)


@triton.jit
def mx4_e3m0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    return _mx4(weight, row, unit, ALIGN, OPTION, 3)


@triton.jit
def _unit_words(line: tl.tuple, unit: tl.tensor, BITS: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """A unit is BITS words."""
    words = ()
    if BITS % 4 == 0:
        for i in tl.static_range(BITS // 4):
            words = words + split4(load_words(line, unit * (4 * BITS) + 16 * i, 4, ALIGN))
    else:
        for i in tl.static_range(BITS):
            words = words + (load_scalar(line, unit * (4 * BITS) + 4 * i, 4, ALIGN),)  # type: ignore[assignment]
    return words


@triton.jit
def _raised(words: tl.tuple, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """2^BITS plus each of the codes FIRST, FIRST + STEP and so on: a code is the top of that float's mantissa."""
    if STEP < 32:
        codes = tl.join(_raised(words, BITS, FIRST, 2 * STEP), _raised(words, BITS, FIRST + STEP, 2 * STEP))
    else:
        AT: tl.constexpr = FIRST * BITS
        bits = shifted(words[AT // 32], 23 - BITS - AT % 32)
        if AT % 32 + BITS > 32:
            bits |= shifted(words[AT // 32 + 1], 55 - BITS - AT % 32)
        codes = as_float(bits & word((1 << BITS) - 1 << 23 - BITS) | word(127 + BITS << 23))
    return codes


@triton.jit
def _scale_and_zero(
    weight: tl.tuple, row: tl.tensor, col: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    """A zero point is raised as the codes are, unless it is stored as a float, which that could round."""
    _, scales, zeros, cols, height = weight
    BITS: tl.constexpr = OPTION[0]
    SYMMETRIC: tl.constexpr = OPTION[1]
    ROWS: tl.constexpr = OPTION[2]
    COLS: tl.constexpr = OPTION[3]
    if COLS:
        group, groups = col // COLS, (cols + COLS - 1) // COLS
    else:
        group, groups = tl.zeros_like(col), 1
    zero = tl.full(col.shape, 3 << BITS - 1, tl.float32)
    if ROWS == 1 and COLS:
        scale = load_half(line_of(scales, row, 2 * groups), 2 * group, ALIGN)
        if not SYMMETRIC:
            line, at = line_of(zeros, row, (groups * BITS + 7) // 8), group * BITS
            around = load_scalar(line, at >> 3, 1, ALIGN) | load_scalar(line, at + BITS - 1 >> 3, 1, ALIGN) << 8
            zero = (around >> (at & 7) & (1 << BITS) - 1 | 1 << BITS).to(tl.float32)
    else:
        band = row.to(tl.int32)
        if ROWS == 0:
            band //= height
        elif ROWS > 1:
            band = band // height * ((height + ROWS - 1) // ROWS) + band % height // ROWS
        SIZE: tl.constexpr = 8 - 4 * SYMMETRIC
        line = line_of(scales, band, SIZE * groups)
        scale = as_float(load_scalar(line, SIZE * group, 4, ALIGN))
        if not SYMMETRIC:
            zero = as_float(load_scalar(line, SIZE * group + 4, 4, ALIGN))
    return scale, zero


@triton.jit
def intn(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    """OPTION is `Integers.arguments`."""
    BITS: tl.constexpr = OPTION[0]
    COLS: tl.constexpr = OPTION[3]
    words = _unit_words(line_of(weight[0], row, (weight[3] * BITS + 7) // 8), unit, BITS, ALIGN)
    codes = _raised(words, BITS, 0, 1).reshape(unit.shape[0], 32)
    if not OPTION[1] and (OPTION[2] != 1 or COLS == 0):
        codes -= 1 << BITS
    if COLS % 32 == 0:
        scale, zero = _scale_and_zero(weight, row, unit * 32, ALIGN, OPTION)
        tile = integers(codes, twice(zero), twice(scale), 0.0)
    elif COLS % 16 == 0:
        scale, zero = _scale_and_zero(weight, row, unit * 32, ALIGN, OPTION)
        next_scale, next_zero = _scale_and_zero(weight, row, unit * 32 + 16, ALIGN, OPTION)
        tile = integers(codes, tl.join(zero, next_zero), tl.join(scale, next_scale), 0.0)
    else:
        col = unit[:, None] * 32 + tl.arange(0, 32)[None, :]
        scales, zeros = _scale_and_zero(weight, row[:, None], col, ALIGN, OPTION)
        tile = floats((codes - zeros) * scales, 1.0, 1.0)
    return tile
