"""How an MX group's peak becomes its exponent byte, and the noise behind the stochastic choices."""

import triton
import triton.language as tl

from qbench_kernels.gpu.encoding.minifloat import as_bits, as_float, divided

# FBGEMM stores no exponent byte above this.
MX4_TOP = tl.constexpr(252)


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
