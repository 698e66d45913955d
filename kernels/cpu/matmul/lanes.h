// The few operations that vector extensions cannot express, or compile badly. Each gives the same values everywhere.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "matmul/weight.h"
#include "simd.h"

// Decoders index their vectors by a loop counter, and rely on it becoming a constant.
#define QBENCH_UNROLL _Pragma("GCC unroll 64")

namespace qbench::QBENCH_ISA {

using float4 = float __attribute__((vector_size(16)));

QBENCH_INLINE vint lane_index() {
  static constexpr int32_t ramp[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<vint>(ramp);
}

// Makes the compiler keep `array` in memory, where a load broadcasts or widens it without a shuffle.
template <class T>
QBENCH_INLINE void keep_in_memory(T& array) {
  asm("" : "+m"(array));
}

// widen_unsigned, widen_signed, widen_words, widen_halves: kLanes bytes, 16-bit words or float16s, one in each lane.
// zip: interleaves two vectors.
// fold: adds a vector's groups of four lanes.

#if defined(__AVX512F__)

QBENCH_INLINE vint widen_unsigned(const void* p) { return vint(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
QBENCH_INLINE vint widen_signed(const void* p) { return vint(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
QBENCH_INLINE vuint widen_words(const void* p) { return vuint(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
QBENCH_INLINE vfloat widen_halves(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }

// table[index % 16]
QBENCH_INLINE vfloat look_up(vfloat table, vint index) { return _mm512_permutexvar_ps(__m512i(index), table); }

QBENCH_INLINE void zip(vfloat a, vfloat b, vfloat& low, vfloat& high) {
  const vint index = lane_index() >> 1 | (lane_index() & 1) << 4;
  low = _mm512_permutex2var_ps(a, __m512i(index), b);
  high = _mm512_permutex2var_ps(a, __m512i(index + 8), b);
}

QBENCH_INLINE float4 fold(vfloat v) {
  const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

#elif defined(__AVX2__)

QBENCH_INLINE vint widen_unsigned(const void* p) { return vint(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
QBENCH_INLINE vint widen_signed(const void* p) { return vint(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
QBENCH_INLINE vuint widen_words(const void* p) { return vuint(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
QBENCH_INLINE vfloat widen_halves(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }

QBENCH_INLINE void zip(vfloat a, vfloat b, vfloat& low, vfloat& high) {
  const __m256 first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(first, second, 0x20);
  high = _mm256_permute2f128_ps(first, second, 0x31);
}

QBENCH_INLINE float4 fold(vfloat v) { return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1); }

#else

#if defined(__aarch64__)

QBENCH_INLINE vint widen_unsigned(const void* p) {
  return vint(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p))))));
}
QBENCH_INLINE vint widen_signed(const void* p) {
  return vint(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))));
}
QBENCH_INLINE vuint widen_words(const void* p) { return vuint(vmovl_u16(load<uint16x4_t>(p))); }
QBENCH_INLINE vfloat widen_halves(const void* p) { return vfloat(vcvt_f32_f16(load<float16x4_t>(p))); }

#elif defined(__x86_64__)

// Each byte four times over.
QBENCH_INLINE vint repeat_bytes(const void* p) {
  const __m128i bytes = _mm_cvtsi32_si128(load<int32_t>(p)), pairs = _mm_unpacklo_epi8(bytes, bytes);
  return vint(_mm_unpacklo_epi16(pairs, pairs));
}
QBENCH_INLINE vint widen_unsigned(const void* p) { return vint(vuint(repeat_bytes(p)) >> 24); }
QBENCH_INLINE vint widen_signed(const void* p) { return repeat_bytes(p) >> 24; }

QBENCH_INLINE vuint widen_words(const void* p) {
  return vuint(_mm_unpacklo_epi16(_mm_cvtsi64_si128(load<int64_t>(p)), __m128i{}));
}

QBENCH_INLINE vfloat widen_halves(const void* p) {
  const vint bits = vint(widen_words(p));
  const vint size = bits & 0x7FFF;
  const vint normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7C00) & 0x7F800000);
  const vint subnormal = vint(to_float(size) * 0x1p-24f);
  return vfloat((size < 0x400 ? subnormal : normal) | vint(vuint(bits ^ size) << 16));
}

#else
#error "The core supports x86-64 and AArch64."
#endif

QBENCH_INLINE void zip(vfloat a, vfloat b, vfloat& low, vfloat& high) {
  low = vfloat{a[0], b[0], a[1], b[1]};
  high = vfloat{a[2], b[2], a[3], b[3]};
}

QBENCH_INLINE float4 fold(vfloat v) { return v; }

#endif

QBENCH_INLINE float half_at(const void* p) { return half_table.values[load<uint16_t>(p)]; }
QBENCH_INLINE vfloat splat_half(const void* p) { return splat(half_at(p)); }

// The sums of four vectors' lanes.
QBENCH_INLINE float4 sum_lanes(float4 a, float4 b, float4 c, float4 d) {
  const float4 ab = float4{a[0], b[0], a[1], b[1]} + float4{a[2], b[2], a[3], b[3]};
  const float4 cd = float4{c[0], d[0], c[1], d[1]} + float4{c[2], d[2], c[3], d[3]};
  return float4{ab[0], ab[1], cd[0], cd[1]} + float4{ab[2], ab[3], cd[2], cd[3]};
}

// A perfect shuffle rotates the bits of an element's index by one, so log2(kLanes) of them swap row and column.
QBENCH_INLINE void transpose(vfloat (&square)[kLanes]) {
  QBENCH_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    vfloat next[kLanes];
    QBENCH_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) zip(square[i], square[i + kLanes / 2], next[2 * i], next[2 * i + 1]);
    QBENCH_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// The first `count` floats, then zeros.
QBENCH_INLINE vfloat load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load<vfloat>(from);
  vfloat v{};
  __builtin_memcpy(&v, from, count * sizeof(float));
  return v;
}

QBENCH_INLINE void store_some(float* to, vfloat v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  const vfloat copy = v;
  __builtin_memcpy(to, &copy, count * sizeof(float));
}

}  // namespace qbench::QBENCH_ISA
