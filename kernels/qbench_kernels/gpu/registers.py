"""What one thread does with the words in its registers.

A tensor's first axis runs over threads, and every other axis stays inside one thread. Joins, splits, reshapes and
permutations of those axes cost no instruction.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the one of these eight that the selector's nibble i names."""
    if INTERPRETED:
        both = high.to(tl.uint64) << 32 | low.to(tl.uint64)
        picked = tl.zeros_like(low)
        for i in tl.static_range(4):
            picked |= (both >> ((selector >> 4 * i & 7) * 8).to(tl.uint64) & 255).to(tl.uint32) << 8 * i
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, is_pure=True, pack=1
        )
    return picked


@triton.jit
def word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint32)


@triton.jit
def held(value: tl.constexpr) -> tl.tensor:
    """A constant that stays in a register. An instruction takes one literal, and ptxas loads a second at every use."""
    if INTERPRETED:
        constant = word(value)
    else:
        # The mask of lower lanes never has its top bit set, which ptxas does not know.
        constant = word(value) | tl.inline_asm_elementwise(
            "mov.u32 $0, %lanemask_lt; shr.u32 $0, $0, 31;", "=r", [], tl.uint32, is_pure=True, pack=1
        )
    return constant


@triton.jit
def shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    if LEFT >= 0:  # noqa: SIM108
        moved = words << LEFT
    else:
        moved = words >> -LEFT
    return moved


@triton.jit
def byte_fields(words: tl.tensor, FROM: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """In each byte, moves BITS bits from bit FROM to bit TO, and clears the rest."""
    return shifted(words, TO - FROM) & word(((1 << BITS) - 1 << TO) * 0x01010101)


@triton.jit
def join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Four tensors [n, k] or [n] as [n, 4 * k], their elements in turn."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], 4 * a.numel // a.shape[0])


@triton.jit
def split4(words: tl.tensor) -> tl.tuple:
    """The columns of [n, 4]."""
    even, odd = words.reshape(words.shape[0], 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def concatenate(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Two tensors [n, k] as [n, 2 * k]."""
    return tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two tensors [n, k] as [n, 2 * k], their elements in turn."""
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def low_half(words: tl.tensor) -> tl.tensor:
    """The float16 in the low 16 bits, as float32."""
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def both_halves(words: tl.tensor) -> tl.tuple:
    """The low and the high float16, as float32. The conversion can read either half, which saves a shift."""
    if INTERPRETED:
        low, high = low_half(words), low_half(words >> 16)
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }",
            "=f,=f,r",
            [words],
            (tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    return low, high


@triton.jit
def unpack_floats(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The numbers of DTYPE that words [n, k] hold, as float32."""
    if tl.float32 == DTYPE:
        values = as_float(words)
    elif tl.float16 == DTYPE:
        values = interleave(*both_halves(words))
    else:
        values = interleave(as_float(words << 16), as_float(words & word(0xFFFF0000)))
    return values


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32. The interpreter's own casts of bfloat16 are not exact."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        wide = as_float(values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32, with ties to even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result
