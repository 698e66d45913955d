"""The tile decoder for integers of 2 to 8 bits, whose planes `qbench_kernels/integers.py` describes."""

import triton
import triton.language as tl

from qbench_kernels.gpu.decoding.loads import line_of, load_half, load_scalar, load_words
from qbench_kernels.gpu.decoding.tiles import floats, integers, twice
from qbench_kernels.gpu.registers import as_float, shifted, split4, word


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
