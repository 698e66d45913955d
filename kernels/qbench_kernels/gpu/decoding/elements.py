"""Codes to float32, four at a time, without the GPU's slow integer conversions.

Each routine takes words [n, k] with a code in every byte, and gives float32 [n, 4 * k].
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from qbench_kernels.gpu.registers import (
    INTERPRETED,
    as_float,
    both_halves,
    byte_fields,
    held,
    interleave,
    join4,
    pick_bytes,
    word,
)


@triton.jit
def _spread(words: tl.tensor, around: tl.tensor, SELECTOR: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return as_float(
        join4(
            pick_bytes(words, around, word(SELECTOR)),
            pick_bytes(words, around, word(SELECTOR + STEP)),
            pick_bytes(words, around, word(SELECTOR + 2 * STEP)),
            pick_bytes(words, around, word(SELECTOR + 3 * STEP)),
        )
    )


@triton.jit
def raised(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """2^BITS + code, for codes that end at bit 6 of their bytes: each byte becomes the top of a float's mantissa."""
    if BITS % 2 == 0:
        words |= held(0x80808080)  # The exponent's lowest bit.
    return _spread(words, held((127 + BITS) // 2 << 24), 0x7044, 0x100)


@triton.jit
def signed_bytes(words: tl.tensor) -> tl.tensor:
    return _spread(words ^ word(0x80808080), held(0x4B000000), 0x7440, 1) - (2.0**23 + 128)


@triton.jit
def upper_halves(words: tl.tensor) -> tl.tensor:
    """Each byte as the upper half of a float16, which is what E5M2 is."""
    first, second = pick_bytes(words, word(0), word(0x1404)), pick_bytes(words, word(0), word(0x3424))
    return join4(*both_halves(first), *both_halves(second))


@triton.jit
def small_floats(words: tl.tensor, FROM: tl.constexpr, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Floats with no infinity or NaN, from bit FROM of each byte, divided by `gain(EXPONENT)`. MANTISSA is 0 to 2."""
    BITS: tl.constexpr = EXPONENT + MANTISSA
    return upper_halves(byte_fields(words, FROM, BITS, 2 - MANTISSA) | byte_fields(words, FROM + BITS, 1, 7))


@triton.constexpr_function
def gain(exponent_bits: int) -> float:
    """What makes up for reading a narrower exponent with float16's bias."""
    return 2.0 ** (16 - (1 << exponent_bits - 1))


@triton.jit
def fine_floats(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Floats that fill the low BITS of each byte, with three mantissa bits, divided by their exponent's `gain`."""
    even, odd = _in_halves(words & 0x00FF00FF, BITS), _in_halves(words >> 8 & 0x00FF00FF, BITS)
    a, c = both_halves(even)
    b, d = both_halves(odd)
    return join4(a, b, c, d)


@triton.jit
def _in_halves(pairs: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    sizes = pairs & ((1 << BITS - 1) - 1) * 0x00010001
    if BITS == 8:
        sizes |= sizes + 0x00010001 & 0x00800080  # E4M3's largest code is NaN.
    return sizes << 7 | pairs << 16 - BITS & word(0x80008000)


@triton.jit
def e4m3(words: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8, 9):
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r",
            [words],
            (tl.uint32, tl.uint32),
            is_pure=True,
            pack=1,
        )
        values = join4(*both_halves(first), *both_halves(second))
    else:
        values = fine_floats(words, 8) * gain(4)
    return values


@triton.jit
def e4m3_pair(pair: tl.tensor) -> tl.tensor:
    """The two E4M3 numbers in the low bytes of [n], as [n, 2]."""
    halves = _in_halves(pair & 0xFF | pair << 8 & 0xFF0000, 8)
    return tl.join(*both_halves(halves)) * gain(4)


@triton.jit
def e8m0(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127), and NaN for 255."""
    return as_float(byte << 23 | tl.where(byte + 1 & 0xFE == 0, 0x400000, 0).to(tl.uint32))


@triton.jit
def looked_up(words: tl.tensor, table: tl.tensor) -> tl.tuple:
    """The bytes that each nibble of [n, 4] picks from 16: those for the low nibbles, and those for the high ones."""
    t = table.to(tl.pointer_type(tl.uint32))
    quarters = tl.load(t), tl.load(t + 1), tl.load(t + 2), tl.load(t + 3)
    first, second = _four_entries(words, quarters), _four_entries(words >> 16, quarters)
    return pick_bytes(first, second, word(0x6420)), pick_bytes(first, second, word(0x7531))


@triton.jit
def _four_entries(nibbles: tl.tensor, quarters: tl.tuple) -> tl.tensor:
    within = nibbles & 0x7777
    low = pick_bytes(quarters[0] + tl.zeros_like(within), quarters[1], within)
    high = pick_bytes(quarters[2] + tl.zeros_like(within), quarters[3], within)
    return pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def nibble_floats(words: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """Four-bit floats [n, 8 * k], the low nibble of each byte first, divided by `gain(EXPONENT)`."""
    return interleave(small_floats(words, 0, EXPONENT, 3 - EXPONENT), small_floats(words, 4, EXPONENT, 3 - EXPONENT))
