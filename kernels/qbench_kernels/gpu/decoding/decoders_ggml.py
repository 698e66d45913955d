"""Tile decoders for GGML's block types. `tiles.py` says what a decoder takes and gives."""

import triton
import triton.language as tl

from qbench_kernels.gpu.decoding.elements import e4m3, gain, looked_up, raised, signed_bytes, small_floats
from qbench_kernels.gpu.decoding.loads import line_of, load_half, load_scalar, load_words
from qbench_kernels.gpu.decoding.tiles import floats, integers, twice
from qbench_kernels.gpu.registers import (
    as_float,
    byte_fields,
    concatenate,
    held,
    join4,
    low_half,
    pick_bytes,
    split4,
    unpack_floats,
    word,
)


@triton.jit
def block_of(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, WEIGHTS: tl.constexpr, BYTES: tl.constexpr) -> tl.tuple:
    """The row, and where in it the unit's block starts."""
    return line_of(weight[0], row, weight[3] // WEIGHTS * BYTES), unit // (WEIGHTS // 32) * BYTES


@triton.jit
def _nibbles(words: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """The low nibbles of 16 bytes and then the high ones, as bytes."""
    return concatenate(byte_fields(words, 0, 4, TO), byte_fields(words, 4, 4, TO))


@triton.jit
def _fifth_bits(bits: tl.tensor) -> tl.tensor:
    """32 bits, each as bit 6 of a byte."""
    fours = concatenate(
        join4(bits, bits >> 4, bits >> 8, bits >> 12), join4(bits >> 16, bits >> 20, bits >> 24, bits >> 28)
    )
    return (fours & 15) * (0x00204081 << 6) & 0x40404040


@triton.jit
def q4_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 18)
    codes = raised(_nibbles(load_words(line, at + 2, 4, ALIGN), 3), 4)
    return integers(codes, 16.0 + 8, twice(load_half(line, at, ALIGN)), 0.0)


@triton.jit
def q4_1(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 20)
    codes, halves = raised(_nibbles(load_words(line, at + 4, 4, ALIGN), 3), 4), load_scalar(line, at, 4, ALIGN)
    return integers(codes, 16.0, twice(low_half(halves)), twice(low_half(halves >> 16 ^ 0x8000)))


@triton.jit
def q5_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 22)
    codes = _nibbles(load_words(line, at + 6, 4, ALIGN), 2) | _fifth_bits(load_scalar(line, at + 2, 4, ALIGN))
    return integers(raised(codes, 5), 32.0 + 16, twice(load_half(line, at, ALIGN)), 0.0)


@triton.jit
def q5_1(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 24)
    codes = _nibbles(load_words(line, at + 8, 4, ALIGN), 2) | _fifth_bits(load_scalar(line, at + 4, 4, ALIGN))
    halves = load_scalar(line, at, 4, ALIGN)
    return integers(raised(codes, 5), 32.0, twice(low_half(halves)), twice(low_half(halves >> 16 ^ 0x8000)))


@triton.jit
def q8_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 34)
    return floats(signed_bytes(load_words(line, at + 2, 8, ALIGN)), 1.0, twice(load_half(line, at, ALIGN)))


@triton.jit
def byte_pair(pair: tl.tensor) -> tl.tensor:
    """The two low bytes of [n], as float32 [n, 2]."""
    magic = held(0x4B000000)
    return as_float(tl.join(pick_bytes(pair, magic, word(0x7440)), pick_bytes(pair, magic, word(0x7441)))) - 2.0**23


@triton.jit
def _two_bit_codes(line: tl.tuple, at: tl.tensor, unit: tl.tensor, TO: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """From 64 bytes in which each 32 hold 128 codes, the lowest fields first. The unit's runs are 32 apart."""
    words = load_words(line, at + (unit & 4) * 8 + (unit & 1) * 16, 4, ALIGN) >> ((unit & 2) * 2)[:, None]
    return concatenate(byte_fields(words, 0, 2, TO), byte_fields(words, 2, 2, TO))


@triton.jit
def _top_bits(line: tl.tuple, at: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """From 32 bytes that hold a bit for each of 256 weights, as bit 6 of a byte. The unit's runs are 32 apart."""
    words = load_words(line, at + (unit & 1) * 16, 4, ALIGN) >> (unit & 6)[:, None]
    return concatenate(byte_fields(words, 0, 1, 6), byte_fields(words, 1, 1, 6))


@triton.jit
def _bytes_two_apart(line: tl.tuple, at: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return load_scalar(line, at, 1, ALIGN) | load_scalar(line, at + 2, 1, ALIGN) << 8


@triton.jit
def q2_k(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 84)
    codes, halves = raised(_two_bit_codes(line, at + 16, unit, 5, ALIGN), 2), load_scalar(line, at + 80, 4, ALIGN)
    four = load_scalar(line, at + (unit & 6) * 2, 4, ALIGN)
    pair = pick_bytes(four, four, 0x20 + (unit & 1) * 0x11)
    scales, mins = byte_pair(pair & 0x0F0F), byte_pair(pair >> 4 & 0x0F0F)
    return integers(codes, 4.0, low_half(halves)[:, None] * scales, low_half(halves >> 16)[:, None] * mins)


@triton.jit
def q3_k(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 110)
    codes = raised(_two_bit_codes(line, at + 32, unit, 4, ALIGN) | _top_bits(line, at, unit, ALIGN), 3)
    low = _bytes_two_apart(line, at + 96 + (unit & 2) * 2 + (unit & 1), ALIGN) >> (unit & 4) & 0x0F0F
    high = _bytes_two_apart(line, at + 104 + (unit & 1), ALIGN) >> (unit & 6) & 0x0303
    return integers(codes, 8.0 + 4, load_half(line, at + 108, ALIGN)[:, None] * (byte_pair(low | high << 4) - 32), 0.0)


@triton.jit
def _six_bit_scales(line: tl.tuple, at: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr) -> tl.tuple:
    """The scales and minimums of q4_k and q5_k."""
    halves, scales, mins, shared = split4(load_words(line, at, 4, ALIGN))
    # Two scales and then two minimums, as bytes.
    early = pick_bytes(scales, mins, 0x5410 + (unit & 2) * 0x1111)
    late = pick_bytes(shared, shared >> 4, 0x5410 + (unit & 2) * 0x1111) & 0x0F0F0F0F | early >> 2 & 0x30303030
    four = tl.where(unit & 4 == 0, early & 0x3F3F3F3F, late)
    return low_half(halves)[:, None] * byte_pair(four), low_half(halves >> 16)[:, None] * byte_pair(four >> 16)


@triton.jit
def q4_k(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 144)
    codes = _nibbles(load_words(line, at + 16 + (unit & 7) * 16, 4, ALIGN), 3)
    scales, mins = _six_bit_scales(line, at, unit, ALIGN)
    return integers(raised(codes, 4), 16.0, scales, mins)


@triton.jit
def q5_k(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 176)
    codes = _nibbles(load_words(line, at + 48 + (unit & 7) * 16, 4, ALIGN), 2) | _top_bits(line, at + 16, unit, ALIGN)
    scales, mins = _six_bit_scales(line, at, unit, ALIGN)
    return integers(raised(codes, 5), 32.0, scales, mins)


@triton.jit
def q6_k(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 210)
    low = _nibbles(load_words(line, at + (unit & 7) * 16, 4, ALIGN), 1)
    high = load_words(line, at + 128 + (unit & 4) * 8 + (unit & 1) * 16, 4, ALIGN) >> (unit & 2)[:, None]
    codes = raised(low | concatenate(byte_fields(high, 0, 2, 5), byte_fields(high, 4, 2, 5)), 6)
    first = at + 192 + (unit & 4) * 2 + (unit & 3)
    pair = load_scalar(line, first, 1, ALIGN) | load_scalar(line, first + 4, 1, ALIGN) << 8
    return integers(codes, 64.0 + 32, load_half(line, at + 208, ALIGN)[:, None] * (byte_pair(pair ^ 0x8080) - 128), 0.0)


@triton.jit
def tq2_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 66)
    codes = raised(_two_bit_codes(line, at, unit, 5, ALIGN), 2)
    return integers(codes, 4.0 + 1, twice(load_half(line, at + 64, ALIGN)), 0.0)


@triton.jit
def _digits(words: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Base-3 digit number `place` of each byte, which is a fraction in 256ths, at bits 5 and 6."""
    power = pick_bytes(word(0x1B090301) + tl.zeros_like(place), word(0x51), place | 0x5550)
    even, odd = (words & 0x00FF00FF) * power & 0x00FF00FF, (words >> 8 & 0x00FF00FF) * power & 0x00FF00FF
    return even * 3 >> 3 & 0x00600060 | odd * 3 << 5 & 0x60006000


@triton.jit
def _ternary_run(line: tl.tuple, at: tl.tensor, run: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Runs 0 to 9 come from the first 32 bytes, 10 to 14 from the next 16, and 15 from the four after those."""
    words = load_words(line, at + tl.where(run < 10, (run & 1) * 16, 32), 4, ALIGN)
    place, last = tl.where(run < 10, run >> 1, run - 10), load_scalar(line, at + 48, 4, ALIGN)
    zero, is_last = tl.zeros_like(run), (run == 15)[:, None]
    places = tl.where(is_last, join4(zero, zero + 1, zero + 2, zero + 3), place[:, None])
    return _digits(tl.where(is_last, last[:, None], words), places)


@triton.jit
def tq1_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 54)
    run = (unit & 7) * 2
    codes = concatenate(_ternary_run(line, at, run, ALIGN), _ternary_run(line, at, run + 1, ALIGN))
    return integers(raised(codes, 2), 4.0 + 1, twice(load_half(line, at + 52, ALIGN)), 0.0)


@triton.jit
def ggml_mxfp4(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 17)
    words, exponent = load_words(line, at + 1, 4, ALIGN), load_scalar(line, at, 1, ALIGN)
    # GGML doubles the values and halves the scale, so that 255 is a number. Its code for -0 is +0.
    words &= ((words & 0x77777777) + 0x77777777) | 0x77777777
    values = concatenate(small_floats(words, 0, 2, 1), small_floats(words, 4, 2, 1))
    scale = as_float(tl.where(exponent < 2, word(0x00200000) << (exponent & 1), exponent - 1 << 23))
    return floats(values, 2 * gain(2), twice(scale))


@triton.jit
def ggml_nvfp4(
    weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr
) -> tl.tuple:
    line, at = block_of(weight, row, unit, 64, 36)
    words = load_words(line, at + 4 + (unit & 1) * 16, 4, ALIGN)
    a, b, c, d = split4(words & (((words & 0x77777777) + 0x77777777) | 0x77777777))  # as in ggml_mxfp4
    values = small_floats(concatenate(join4(a, b, a >> 4, b >> 4), join4(c, d, c >> 4, d >> 4)), 0, 2, 1)
    # GGML ignores a scale's sign bit, and reads E4M3's first NaN as 0.
    pair = load_scalar(line, at + (unit & 1) * 2, 2, ALIGN)
    stored = tl.join(pair & 255, pair >> 8)
    sizes = tl.where(stored == 127, 0, stored & 127).to(tl.uint32)
    scales = tl.where(sizes < 8, sizes.to(tl.float32) * 2.0**-9, as_float((sizes << 20) + (120 << 23)))
    return floats(values, gain(2), scales)


@triton.jit
def f8_e4m3(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    return floats(e4m3(load_words(line_of(weight[0], row, weight[3]), unit * 32, 8, ALIGN)), 1.0, 1.0)


@triton.jit
def q1_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 128, 18)
    pluses = raised(_fifth_bits(load_scalar(line, at + 2 + (unit & 3) * 4, 4, ALIGN)), 1)
    return floats(2 * pluses - 5, 1.0, twice(load_half(line, at, ALIGN)))


@triton.jit
def _pairs_of_bits(bits: tl.tensor) -> tl.tensor:
    """16 fields of two bits, each at bits 5 and 6 of a byte."""
    fours = join4(bits, bits >> 8, bits >> 16, bits >> 24) & 255
    fours |= fours << 12
    return (fours | fours << 6) << 5 & 0x60606060


@triton.jit
def q2_0(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 64, 18)
    first, second = [_pairs_of_bits(load_scalar(line, at + 2 + (unit & 1) * 8 + 4 * i, 4, ALIGN)) for i in (0, 1)]
    return integers(raised(concatenate(first, second), 2), 4.0 + 1, twice(load_half(line, at, ALIGN)), 0.0)


@triton.jit
def _iq4_levels(words: tl.tensor, table: tl.tensor) -> tl.tensor:
    low, high = looked_up(words, table)
    return signed_bytes(concatenate(low, high))


@triton.jit
def iq4_nl(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 32, 18)
    return floats(_iq4_levels(load_words(line, at + 2, 4, ALIGN), weight[1]), 1.0, twice(load_half(line, at, ALIGN)))


@triton.jit
def iq4_xs(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    line, at = block_of(weight, row, unit, 256, 136)
    head, low, sub = load_scalar(line, at, 4, ALIGN), load_scalar(line, at + 4, 4, ALIGN), unit & 7
    scale = (low >> 4 * sub & 15 | (head >> 16 + 2 * sub & 3) << 4).to(tl.float32) - 32
    return floats(
        _iq4_levels(load_words(line, at + 8 + sub * 16, 4, ALIGN), weight[1]), 1.0, twice(low_half(head) * scale)
    )


@triton.jit
def unscaled(weight: tl.tuple, row: tl.tensor, unit: tl.tensor, ALIGN: tl.constexpr, OPTION: tl.constexpr) -> tl.tuple:
    """f16 and bf16. OPTION is the name."""
    words = load_words(line_of(weight[0], row, 2 * weight[3]), unit * 64, 16, ALIGN)
    return floats(unpack_floats(words, tl.float16 if OPTION == "f16" else tl.bfloat16), 1.0, 1.0)
