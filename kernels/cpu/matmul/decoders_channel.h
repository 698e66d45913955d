// The layouts of any width: int8 and fp8, with one scale for each row, f16 and bf16.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

template <int kWeightBytes>
struct AnyWidth : Decoder {
  static constexpr int kStep = 64 / kWeightBytes, kBytes = 64;
  static constexpr bool kRagged = true;
  using Padding = uint8_t[64];

  const uint8_t* bytes;

  QBENCH_INLINE void open(const Row& row, int64_t i) { bytes = row.data + 64 * i; }

  QBENCH_INLINE void open_part(const Row& row, int64_t i, int count, Padding& padding) {
    __builtin_memset(padding, 0, sizeof padding);
    __builtin_memcpy(padding, row.data + 64 * i, count * kWeightBytes);
    bytes = padding;
  }
};

struct F16 : AnyWidth<2> {
  QBENCH_INLINE vfloat get(int v) const { return widen_halves(bytes + 2 * kLanes * v); }
};

struct BF16 : AnyWidth<2> {
  QBENCH_INLINE vfloat get(int v) const { return vfloat(widen_words(bytes + 2 * kLanes * v) << 16); }
};

struct Int8 : AnyWidth<1> {
  QBENCH_INLINE vfloat get(int v) const { return to_float(widen_signed(bytes + kLanes * v)); }

  static QBENCH_INLINE float row_scale(const Row& row) { return load<float>(row.scales); }
  template <class T>
  static QBENCH_INLINE T scale_row(T value, T scale) {
    return value * scale;
  }
};

// An E4M3 code, moved under a float16's sign and the low four bits of its exponent, reads as its value / 256.
struct Fp8 : AnyWidth<1> {
  static QBENCH_INLINE vword sign_extend(const uint8_t* p) {
#if defined(__AVX512F__)
    return vword(_mm512_cvtepi8_epi16(load<__m256i>(p)));
#elif defined(__AVX2__)
    return vword(_mm256_cvtepi8_epi16(load<__m128i>(p)));
#elif defined(__aarch64__)
    return vword(vmovl_s8(load<int8x8_t>(p)));
#else
    return vword(_mm_srai_epi16(_mm_unpacklo_epi8(__m128i{}, _mm_cvtsi64_si128(load<int64_t>(p))), 8));
#endif
  }

  QBENCH_INLINE vfloat get(int v) const {
    const vword shifted = sign_extend(bytes + kLanes * (v & ~1)) << 7;
    // Bit 14 is a spare copy of the sign. Only the NaN code carries into it, so this leaves it set for NaN alone.
    const vword halves = shifted ^ ((shifted + 0x80) & 0x4000);
    return widen_halves(reinterpret_cast<const uint8_t*>(&halves) + 2 * kLanes * (v & 1));
  }

  static QBENCH_INLINE float row_scale(const Row& row) { return load<float>(row.scales); }
  template <class T>
  static QBENCH_INLINE T scale_row(T value, T scale) {
    return value * 256.0f * scale;
  }
};

}  // namespace qbench::QBENCH_ISA
