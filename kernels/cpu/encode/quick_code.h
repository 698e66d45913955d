// The searches' innermost step, for the numbers that nearly every block has.
#pragma once

#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

// Whether every lane is a number that `nearest` rounds without wrapping around.
QBENCH_INLINE bool is_tame(vfloat v) {
  const vfloat size = magnitude(v), limit = splat(0x1p22f);
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(size, limit, _CMP_NLT_UQ) == 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(vfloat(size < limit)) == 0xff;
#else
  return !any(~(size < limit));
#endif
}

// clamp(nearest(v), Low, High) in half the steps, but for the sign of 0, and only for a tame v.
// It bounds the bits as integers, which leaves the CPU's floating-point adders to the sums.
template <int Low, int High>
QBENCH_INLINE vfloat quick_code(vfloat v) {
  static_assert(Low <= 0 && High > 0);
#if defined(__AVX2__)
  constexpr int kToEven = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
#endif
#if defined(__AVX512F__)
  const __m512i low = __m512i(splat(float(Low))), high = __m512i(splat(float(High)));
  const __m512i bits = _mm512_maskz_min_epi32(0xffff, __m512i(_mm512_maskz_roundscale_ps(0xffff, v, kToEven)), high);
  return vfloat(Low == 0 ? _mm512_maskz_max_epi32(0xffff, bits, low) : _mm512_maskz_min_epu32(0xffff, bits, low));
#elif defined(__AVX2__)
  const __m256i low = __m256i(splat(float(Low))), high = __m256i(splat(float(High)));
  const __m256i bits = _mm256_min_epi32(__m256i(_mm256_round_ps(v, kToEven)), high);
  return vfloat(Low == 0 ? _mm256_max_epi32(bits, low) : _mm256_min_epu32(bits, low));
#else
  return clamp(v + 0x1.8p23f - 0x1.8p23f, Low, High);
#endif
}

}  // namespace qbench::QBENCH_ISA::encoding
