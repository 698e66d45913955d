// Float32 to the two 16-bit floats, ties to even, as torch casts. NaN stays NaN.
#pragma once

#include "encode/lanes.h"

namespace qbench::QBENCH_ISA {

using HalfLanes = uint16_t __attribute__((vector_size(2 * kLanes)));

// Each lane's upper 16 bits.
QBENCH_INLINE HalfLanes upper_halves(vuint v) {
#if defined(__x86_64__) && !defined(__AVX2__)
  // SSE2 narrows only with saturation, which the compiler does not find.
  return bit_cast<HalfLanes>(_mm_cvtsi128_si64(_mm_packs_epi32(__m128i(vint(v) >> 16), __m128i{})));
#else
  return __builtin_convertvector(v >> 16, HalfLanes);
#endif
}

QBENCH_INLINE HalfLanes to_float16(vfloat v) {
#if defined(__AVX512F__)
  return HalfLanes(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return HalfLanes(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  return upper_halves(vuint(encoding::to_half(v) | ((v != v) & 0x200)) << 16);
#endif
}

QBENCH_INLINE HalfLanes to_bfloat16(vfloat v) {
  // Rounding could carry out of a NaN's exponent.
  const vuint bits = vuint(v == v ? v : splat(__builtin_nanf("")));
  return upper_halves(bits + 0x7fff + (bits >> 16 & 1));
}

}  // namespace qbench::QBENCH_ISA
