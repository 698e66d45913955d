"""Scaling, and conversions between float32 and narrower floats.

They work on the bits, with no cast to bfloat16 or FP8, so the results are the same on every GPU and in Triton's
interpreter. Launch with `enable_fp_fusion=False`: a fused multiply-add would skip a rounding that decides bytes.
"""

import triton
import triton.language as tl

INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def size_bits(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They sort as the sizes do, with NaN above Inf, so their maximum never loses a NaN."""
    return as_bits(x) & 0x7FFFFFFF


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """float32, bfloat16 or float16 values as float32."""
    return as_float(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16) if x.dtype == tl.bfloat16 else x.to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 values rounded to float32, bfloat16 or float16, with ties to even."""
    if dtype == tl.bfloat16:
        bits = as_bits(x)
        upper = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        narrow = upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = x.to(dtype)
    return narrow


@triton.jit
def divided(x: tl.tensor, divisor: tl.constexpr) -> tl.tensor:
    """Correctly rounded, which Triton's `/` is not."""
    return tl.div_rn(x, tl.full(x.shape, divisor, tl.float32))


@triton.jit
def in_units(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, or zero where the scale is zero or NaN."""
    usable = scale > 0
    return tl.where(usable, tl.div_rn(x, tl.broadcast_to(tl.where(usable, scale, 1.0), x.shape)), 0.0)


@triton.jit
def scale_of(peak_bits: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The scale that takes a peak to TOP, or NaN where the peak is not finite."""
    return as_float(tl.where(peak_bits < INFINITY_BITS, as_bits(divided(as_float(peak_bits), TOP)), 0x7FC00000))


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """x as int32 with ties to even, for |x| < 2^22."""
    return as_bits(x + 12582912.0) - 0x4B400000  # from 1.5 * 2^23, float32's step is 1


@triton.jit
def minifloat_codes(
    x: tl.tensor,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    TIES_AWAY: tl.constexpr = False,
    draws: tl.tensor | None = None,
) -> tl.tensor:
    """The nearest float with so many exponent and mantissa bits, saturating at TOP: its code, in an int32.

    With `draws`, uniform in [0, 1), a size rounds up where the share of a step that it has covered exceeds its draw.
    """
    tl.static_assert(MANTISSA > 0 or TIES_AWAY or draws is not None, "ties to even need a mantissa bit")
    lowest: tl.constexpr = 129 - (1 << (EXPONENT - 1))  # float32's exponent field for the least normal value
    sign: tl.constexpr = 1 << (EXPONENT + MANTISSA)
    size = as_bits(tl.minimum(tl.abs(x), TOP))
    binade = tl.maximum(size >> 23, lowest)
    if draws is None:
        if TIES_AWAY:
            size |= 1
        # The last bit of `anchor` is worth one step of this binade, and its low bits hold the code that those steps
        # count from. So one addition rounds the size, and leaves its code in the low bits.
        anchor = binade * ((1 << 23) + (1 << MANTISSA)) + (((23 - MANTISSA) << 23) - (lowest << MANTISSA))
        codes = as_bits(as_float(size) + as_float(anchor)) & (sign - 1)
    else:
        steps = as_float(size) * as_float((254 + MANTISSA - binade) << 23)
        whole = steps.to(tl.int32)
        codes = ((binade - lowest) << MANTISSA) + whole + (steps - whole.to(tl.float32) > draws).to(tl.int32)
    return codes | ((as_bits(x) >> (31 - EXPONENT - MANTISSA)) & sign)


@triton.jit
def e4m3_as_half(codes: tl.tensor) -> tl.tensor:
    """The float16 values of uint8 E4M3 codes."""
    bits = codes.to(tl.int16)
    moved = tl.where((bits & 0x7F) == 0x7F, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
    return moved.to(tl.int16).to(tl.float16, bitcast=True) * 256.0  # the exponents' biases are 15 and 7
