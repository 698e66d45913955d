// GGML's ternary types, Q1_0 and Q2_0. Each comment lists a block's fields in order, with their sizes in bytes.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

// (code - 1) * scale, for the code in the two bits at kShift.
template <int kShift = 0>
QBENCH_INLINE vfloat ternary(vint bits, vfloat scale) {
#if defined(__AVX512F__)
  return look_up(to_float((lane_index() >> kShift & 3) - 1) * scale, bits);
#elif defined(__AVX2__)
  return _mm256_permutevar_ps(to_float((lane_index() & 3) - 1) * scale, __m256i(bits >> kShift));
#else
  return to_float((bits >> kShift & 3) - 1) * scale;
#endif
}

// five codes in each of 32 and then 16 bytes, four codes in each of 4, scale 2
struct TQ1_0 : Decoder {
  static constexpr int kStep = 256, kBytes = 54;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  // A byte is a base-3 fraction in 256ths. Times a power of 3, it loses the digits before the one wanted.
  static QBENCH_INLINE vint digit(vint bytes, vint power) {
    const vword rest = vword(bytes) * vword(power << 8);
#if defined(__AVX512F__)
    return vint(_mm512_mulhi_epu16(__m512i(rest), _mm512_set1_epi32(3)));
#elif defined(__AVX2__)
    return vint(_mm256_mulhi_epu16(__m256i(rest), _mm256_set1_epi32(3)));
#else
    return vint(rest) * 3 >> 16;
#endif
  }

  QBENCH_INLINE vfloat get(int v) const {
    static constexpr int32_t powers[5] = {1, 3, 9, 27, 81};
    static constexpr int32_t last_powers[16] = {1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
    const int at = kLanes * v;
    vint codes;
    if (at < 160) {
      codes = digit(widen_unsigned(block + at % 32), splat(powers[at / 32]));
    } else if (at < 240) {
      codes = digit(widen_unsigned(block + 32 + at % 16), splat(powers[at / 16 - 10]));
    } else {
      const vint bytes = splat(load<int32_t>(block + 48)) >> (lane_index() & 3) * 8;
      codes = digit(bytes, load<vint>(last_powers + at % 16));
    }
    return ternary(codes, splat_half(block + 52));
  }
};

// two-bit codes 64, scale 2
struct TQ2_0 : Decoder {
  static constexpr int kStep = 256, kBytes = 66;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v, field = at / 32 % 4;
    const vint bits = widen_unsigned(block + at / 128 * 32 + at % 32) >> field / 2 * 4;
    return field % 2 ? ternary<2>(bits, splat_half(block + 64)) : ternary(bits, splat_half(block + 64));
  }
};

// scale 2, two-bit codes 16
struct Q2_0 : Decoder {
  static constexpr int kStep = 64, kBytes = 18;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v;
    const int32_t bits = load<int32_t>(block + 2 + at / 16 * 4) >> at % 16 * 2;
    return ternary(kLanes == 4 ? vint{bits, bits >> 2, bits >> 4, bits >> 6} : splat(bits) >> 2 * lane_index(),
                   splat_half(block));
  }
};

// scale 2, signs 16
struct Q1_0 : Decoder {
  static constexpr int kStep = 128, kBytes = 18;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v;
    const vfloat scale = splat_half(block);
    const uint16_t pluses = load<uint16_t>(block + 2 + at / 16 * 2) >> at % 16;
#if defined(__AVX512F__)
    return _mm512_mask_blend_ps(pluses, -scale, scale);
#else
    return (splat(int32_t(pluses)) & splat(1) << lane_index()) == 0 ? -scale : scale;
#endif
  }
};

}  // namespace qbench::QBENCH_ISA
