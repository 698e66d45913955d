// The small floats of the FP8 and MX layouts.
#pragma once

#include "encode.h"
#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

// 2^power, for powers from -126 to 127.
QBENCH_INLINE vfloat power_of_two(vint power) { return from_bits((power + 127) << 23); }

// Top is the code of the largest finite value.
template <int Exponent, int Mantissa, int Top>
struct SmallFloat {
  static constexpr int kExponent = Exponent, kMantissa = Mantissa, kBits = 1 + Exponent + Mantissa;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1, kTopPower = (Top >> Mantissa) - kBias;
  static constexpr float kLargest = (1 + float(Top % (1 << Mantissa)) / (1 << Mantissa)) * (1 << kTopPower);

  // Ties to even, saturating.
  static QBENCH_INLINE vint code(vfloat v) { return small_float<Exponent, Mantissa, Top>(v); }

  // Rounds a magnitude up if its distance from the level below, as a share of the step, is more than `draw`.
  static QBENCH_INLINE vint code(vfloat v, vfloat draw) {
    const vfloat size = lesser(magnitude(v), splat(kLargest));
    const vint power = at_least((bits_of(size) >> 23) - 127, 1 - kBias);
    const vfloat steps = size * power_of_two(Mantissa - power);
    const vint whole = truncate_to_int(steps), sign = (bits_of(v) >> 31) & (1 << (kBits - 1));
    return (((power + kBias - 1) << Mantissa) + whole - (steps - to_float(whole) > draw)) | sign;
  }

  // Whether a positive value's code, under an E8M0 byte, stands for 2^128 or more.
  static QBENCH_INLINE vint overflows(vint code, vint exponent) { return code >= (255 + kBias - exponent) << Mantissa; }
};

using E2M1 = SmallFloat<2, 1, 7>;
using E3M0 = SmallFloat<3, 0, 7>;
using E2M3 = SmallFloat<2, 3, 31>;
using E3M2 = SmallFloat<3, 2, 31>;
using E4M3 = SmallFloat<4, 3, 0x7e>;
using E5M2 = SmallFloat<5, 2, 0x7b>;

}  // namespace qbench::QBENCH_ISA::encoding
