"""Tile decoders for the IQ1, IQ2 and IQ3 types. Their codes name points of a grid, which stands where scales would."""

import triton
import triton.language as tl

from qbench_kernels.gpu.decoding.decoders_ggml import block_of, byte_pair
from qbench_kernels.gpu.decoding.elements import signed_bytes
from qbench_kernels.gpu.decoding.loads import load_half, load_scalar
from qbench_kernels.gpu.decoding.tiles import floats
from qbench_kernels.gpu.registers import concatenate, join4, low_half, word


@triton.jit
def _four_weights(grid: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(grid.to(tl.pointer_type(tl.uint32)) + index)


@triton.jit
def _points_of_eight(grid: tl.tensor, points: tl.tuple) -> tl.tensor:
    """The sizes of four points, as the bytes of [n, 8]."""
    first = join4(*[_four_weights(grid, 2 * point) for point in points])
    second = join4(*[_four_weights(grid, 2 * point + 1) for point in points])
    return tl.join(first, second).reshape(first.shape[0], 8)


@triton.jit
def _points_of_four(grid: tl.tensor, low: tl.tensor, ninth_bits: tl.tensor) -> tl.tensor:
    """The sizes of the four points that the bytes of `low` name, as the bytes of [n, 4]."""
    return join4(*[_four_weights(grid, low >> 8 * i & 255 | (ninth_bits >> i & 1) << 8) for i in (0, 1, 2, 3)])


@triton.jit
def _with_parity(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """32 signs from four times seven: each eighth makes the number of minuses even."""
    signs = a & 127 | (b & 127) << 8 | (c & 127) << 16 | (d & 127) << 24
    parity = signs ^ signs << 4
    parity ^= parity << 2
    return signs | (parity ^ parity << 1) & 0x80808080


@triton.jit
def _on_grid(sizes: tl.tensor, signs: tl.tensor, scale: tl.tensor, pair: tl.tensor, UNIT: tl.constexpr) -> tl.tuple:
    """`pair` holds each run's four-bit scale s in a byte, which stands for (2s + 1) * UNIT. No size is 0."""
    low, high = (
        join4(signs, signs >> 4, signs >> 8, signs >> 12),
        join4(signs >> 16, signs >> 20, signs >> 24, signs >> 28),
    )
    minus = (concatenate(low, high) & 15) * 0x00204081 & 0x01010101
    return floats(signed_bytes((sizes ^ minus * 255) + minus), 1.0, scale[:, None] * (2 * byte_pair(pair) + 1) * UNIT)


@triton.jit
def _nibble_pair(byte: tl.tensor) -> tl.tensor:
    return (byte | byte << 4) & 0x0F0F


@triton.jit
def iq2_xxs(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 66)
    low, rest = (
        load_scalar(line, at + 2 + (unit & 7) * 8, 4, ALIGN),
        load_scalar(line, at + 6 + (unit & 7) * 8, 4, ALIGN),
    )
    sizes = _points_of_eight(weight[1], (low & 255, low >> 8 & 255, low >> 16 & 255, low >> 24))
    signs = _with_parity(rest, rest >> 7, rest >> 14, rest >> 21)
    return _on_grid(sizes, signs, load_half(line, at, ALIGN), (rest >> 28) * 0x0101, 0.125)


@triton.jit
def iq2_xs(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 74)
    a, b, c, d = [load_scalar(line, at + 2 + (unit & 7) * 8 + 2 * i, 2, ALIGN) for i in (0, 1, 2, 3)]
    sizes = _points_of_eight(weight[1], (a & 511, b & 511, c & 511, d & 511))
    pair = _nibble_pair(load_scalar(line, at + 66 + (unit & 7), 1, ALIGN))
    return _on_grid(sizes, _with_parity(a >> 9, b >> 9, c >> 9, d >> 9), load_half(line, at, ALIGN), pair, 0.125)


@triton.jit
def iq2_s(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 82)
    sub = unit & 7
    low, high = load_scalar(line, at + 2 + sub * 4, 4, ALIGN), load_scalar(line, at + 66 + sub, 1, ALIGN)
    sizes = _points_of_eight(weight[1], [low >> 8 * i & 255 | (high >> 2 * i & 3) << 8 for i in (0, 1, 2, 3)])
    signs, pair = (
        load_scalar(line, at + 34 + sub * 4, 4, ALIGN),
        _nibble_pair(load_scalar(line, at + 74 + sub, 1, ALIGN)),
    )
    return _on_grid(sizes, signs, load_half(line, at, ALIGN), pair, 0.125)


@triton.jit
def _iq3_sizes(grid: tl.tensor, line: tl.tuple, at: tl.tensor, ninth_bits: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    first = _points_of_four(grid, load_scalar(line, at, 4, ALIGN), ninth_bits)
    return concatenate(first, _points_of_four(grid, load_scalar(line, at + 4, 4, ALIGN), ninth_bits >> 4))


@triton.jit
def iq3_xxs(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 98)
    sizes = _iq3_sizes(weight[1], line, at + 2 + (unit & 7) * 8, tl.zeros_like(unit), ALIGN)
    rest = load_scalar(line, at + 66 + (unit & 7) * 4, 4, ALIGN)
    signs = _with_parity(rest, rest >> 7, rest >> 14, rest >> 21)
    return _on_grid(sizes, signs, load_half(line, at, ALIGN), (rest >> 28) * 0x0101, 0.25)


@triton.jit
def iq3_s(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 110)
    sub = unit & 7
    sizes = _iq3_sizes(weight[1], line, at + 2 + sub * 8, load_scalar(line, at + 66 + sub, 1, ALIGN), ALIGN)
    scale = load_scalar(line, at + 106 + (sub >> 1), 1, ALIGN) >> (sub & 1) * 4 & 15
    return _on_grid(
        sizes, load_scalar(line, at + 74 + sub * 4, 4, ALIGN), load_half(line, at, ALIGN), scale * 0x0101, 1.0
    )


@triton.jit
def _shifted(grid: tl.tensor, low: tl.tensor, tops: tl.tensor, scale: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """Four points of IQ1. A nibble of `tops` holds a point's three high bits, under the sign of its shift."""
    levels = _points_of_eight(grid, [low >> 8 * i & 255 | (tops >> 4 * i & 7) << 8 for i in (0, 1, 2, 3)])
    minus = join4(tops >> 3, tops >> 7, tops >> 11, tops >> 15) & 1
    # In eighths, and counted from -128 for the moment, so that no byte borrows from the next.
    eighths = (levels << 3 & word(0xF8F8F8F8) ^ word(0x80808080)) + 0x01010101
    eighths -= tl.join(minus, minus).reshape(levels.shape[0], 8) * 0x02020202
    return floats(signed_bytes(eighths ^ word(0x80808080)), 1.0, scale[:, None] * (2 * byte_pair(pair) + 1) * 0.125)


@triton.jit
def iq1_s(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 50)
    sub = unit & 7
    low, rest = load_scalar(line, at + 2 + sub * 4, 4, ALIGN), load_scalar(line, at + 34 + sub * 2, 2, ALIGN)
    tops = rest & 7 | rest << 1 & 0x70 | rest << 2 & 0x700 | rest << 3 & 0x7000 | (rest >> 15) * 0x8888
    return _shifted(weight[1], low, tops, load_half(line, at, ALIGN), (rest >> 12 & 7) * 0x0101)


@triton.jit
def iq1_m(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 56)
    sub = unit & 7
    low, tops = load_scalar(line, at + sub * 4, 4, ALIGN), load_scalar(line, at + 32 + sub * 2, 2, ALIGN)
    first, last = load_scalar(line, at + 48, 4, ALIGN), load_scalar(line, at + 52, 4, ALIGN)
    half = first >> 12 & 15 | first >> 24 & 0xF0 | last >> 4 & 0xF00 | last >> 16 & 0xF000
    scales = tl.where(sub < 4, first, last) >> (sub & 2) * 8 + (sub & 1) * 6
    return _shifted(weight[1], low, tops, low_half(half), scales & 7 | scales << 5 & 0x700)
