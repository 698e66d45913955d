// Arithmetic on lanes. Nothing here, in search.h or in a block type's header moves a value between lanes, so each
// lane computes what a scalar program would, and the bytes do not depend on the width of a register.
#pragma once

#include "simd.h"

namespace qbench::QBENCH_ISA::encoding {

// `lesser` and `greater` return b on a tie or a NaN, as x86's instructions do.
#if defined(__AVX512F__)
// The unmasked intrinsics make GCC 12 warn about its own header.
QBENCH_INLINE vfloat lesser(vfloat a, vfloat b) { return _mm512_maskz_min_ps(0xffff, a, b); }
QBENCH_INLINE vfloat greater(vfloat a, vfloat b) { return _mm512_maskz_max_ps(0xffff, a, b); }
QBENCH_INLINE vfloat root(vfloat v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
#elif defined(__AVX2__)
QBENCH_INLINE vfloat lesser(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
QBENCH_INLINE vfloat greater(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
QBENCH_INLINE vfloat root(vfloat v) { return _mm256_sqrt_ps(v); }
#elif defined(__x86_64__) && !defined(QBENCH_ONE_LANE)
QBENCH_INLINE vfloat lesser(vfloat a, vfloat b) { return _mm_min_ps(a, b); }
QBENCH_INLINE vfloat greater(vfloat a, vfloat b) { return _mm_max_ps(a, b); }
QBENCH_INLINE vfloat root(vfloat v) { return _mm_sqrt_ps(v); }
#else
QBENCH_INLINE vfloat lesser(vfloat a, vfloat b) { return a < b ? a : b; }
QBENCH_INLINE vfloat greater(vfloat a, vfloat b) { return a > b ? a : b; }
QBENCH_INLINE vfloat root(vfloat v) {
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
}
#endif

QBENCH_INLINE bool any(vint mask) {
  int32_t merged = 0;
  for (int lane = 0; lane < kLanes; ++lane) merged |= mask[lane];
  return merged != 0;
}

#if defined(QBENCH_ONE_LANE)
constexpr float kZero = 0.0f;  // a GPU sees only those of the host's constants that are scalars
#else
constexpr vfloat kZero{};
#endif

QBENCH_INLINE vint bits_of(vfloat v) { return bit_cast<vint>(v); }
QBENCH_INLINE vfloat from_bits(vint v) { return bit_cast<vfloat>(v); }
QBENCH_INLINE vfloat magnitude(vfloat v) { return from_bits(bits_of(v) & 0x7fffffff); }

// Non-zero in the lanes that hold NaN or Inf.
QBENCH_INLINE vint not_finite(vfloat v) { return bits_of(v - v); }

QBENCH_INLINE vint at_most(vint v, int high) { return v < high ? v : splat(high); }
QBENCH_INLINE vint at_least(vint v, int low) { return v > low ? v : splat(low); }
QBENCH_INLINE vfloat at_most(vfloat v, int high) { return lesser(v, splat(float(high))); }
QBENCH_INLINE vfloat clamp(vfloat v, int low, int high) { return at_most(greater(v, splat(float(low))), high); }

// Rounds ties to even. Beyond 2^22 it wraps around as ggml does, which shows in blocks of tiny values.
QBENCH_INLINE vfloat nearest(vfloat v) {
  constexpr float kShift = 0x1.8p23f;
#if defined(QBENCH_ONE_LANE)
  // The NaN that a CPU computes has the mantissa of kShift, and so rounds to 0. A GPU's has every bit set.
  v = v == v ? v : kZero;
#endif
  return from_bits((bits_of(v + kShift) & 0x007fffff) | 0x4b000000) - kShift;
}

QBENCH_INLINE vint nearest_integer(vfloat v) { return truncate_to_int(nearest(v)); }
QBENCH_INLINE vint signed_byte(vint v) { return ((v + 128) & 0xff) - 128; }

// v / scale, or 0 under a scale of 0.
QBENCH_INLINE vfloat in_units(vfloat v, vfloat scale) { return scale > 0.0f ? v / scale : kZero; }
QBENCH_INLINE vfloat reciprocal(vfloat scale) { return scale != 0.0f ? 1.0f / scale : kZero; }

// The code of v in a float of Exponent and Mantissa bits, ties to even. Magnitudes saturate at the code Top.
template <int Exponent, int Mantissa, int Top>
QBENCH_INLINE vint small_float(vfloat v) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1, kDropped = 23 - Mantissa;
  const vfloat size = lesser(magnitude(v), splat(0x1p100f));
  const vint bits = bits_of(size) - ((127 - kBias) << 23);
  const vint normal = (bits + ((1 << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
  // In a sum with this number, the last place is worth one subnormal step.
  const vint anchor = splat((127 + kDropped + 1 - kBias) << 23);
  const vint subnormal = bits_of(size + from_bits(anchor)) - anchor;
  const vint sign = (bits_of(v) >> 31) & (1 << (Exponent + Mantissa));
  return at_most(bits < (1 << 23) ? subnormal : normal, Top) | sign;
}

constexpr int kHalfInfinity = 0x7c00;

QBENCH_INLINE vint to_half(vfloat v) { return small_float<5, 10, kHalfInfinity>(v); }
QBENCH_INLINE vint is_half_infinite(vint half) { return (half & 0x7fff) == kHalfInfinity; }

QBENCH_INLINE vfloat from_half(vint half) {
  const vint size = half & 0x7fff;
  const vfloat value = size < 0x400 ? to_float(size) * 0x1p-24f : from_bits((size << 13) + (112 << 23));
  return (half & 0x8000) != 0 ? -value : value;
}

struct Extent {
  vfloat low, high;
};

// Between 0 and -0 the first wins.
QBENCH_INLINE Extent extent(const vfloat* x, int count) {
  Extent range{x[0], x[0]};
  for (int i = 1; i < count; ++i) range = {lesser(x[i], range.low), greater(x[i], range.high)};
  return range;
}

// The first value of the greatest magnitude, or +0.
QBENCH_INLINE vfloat signed_peak(const vfloat* x, int count) {
  vfloat peak{}, size{};
  for (int i = 0; i < count; ++i) {
    peak = magnitude(x[i]) > size ? x[i] : peak;
    size = greater(magnitude(x[i]), size);
  }
  return peak;
}

QBENCH_INLINE vfloat positive_peak(const vfloat* x, int count) {
  vfloat peak{};
  for (int i = 0; i < count; ++i) peak = greater(x[i], peak);
  return peak;
}

QBENCH_INLINE vfloat total(const vfloat* x, int count) {
  vfloat sum{};
  for (int i = 0; i < count; ++i) sum += x[i];
  return sum;
}

QBENCH_INLINE vfloat add_squares(const vfloat* x, int count, vfloat sum = kZero) {
  for (int i = 0; i < count; ++i) sum += x[i] * x[i];
  return sum;
}

}  // namespace qbench::QBENCH_ISA::encoding
