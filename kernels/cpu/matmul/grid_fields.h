// Where the IQ2 and IQ3 types keep their fields. Each comment lists them in order, with their sizes in bytes.
//
// A block is an fp16 scale and 32 groups of eight weights. A group is one point of a grid, or two points of four, and a
// field of signs. kSubBlock weights share a four-bit scale s, which stands for (2s + 1) * kUnit. Each type has:
//
//   point(block, p), signs(block, g), scale(block, sub)     one field at a time
//   points(block, half), all_signs(block), scales(block)    AVX-512: a word for each group, and a lane for each scale.
//                                                           Bits above a field's own may hold anything.
#pragma once

#include "matmul/lanes.h"

namespace qbench::QBENCH_ISA {

#if defined(__AVX512F__)
using vwords = uint16_t __attribute__((vector_size(64)));

// The same four words in every 64 bits.
QBENCH_INLINE vwords each_four(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  return vwords(_mm512_set1_epi64(a | b << 16 | c << 32 | d << 48));
}

QBENCH_INLINE vwords bytes_to_words(const uint8_t* p) { return vwords(_mm512_cvtepu8_epi16(load<__m256i>(p))); }

// Words made of the bytes of their own 64 bits: `index` holds two byte numbers in each word.
QBENCH_INLINE vwords pick_within_64(__m512i v, vwords index) {
  return vwords(_mm512_shuffle_epi8(v, __m512i(vint(index) + (lane_index() & 2) * 0x04040404)));
}

// The 32 two-bit fields of eight bytes, each at bit 8 of its word and with nothing below.
QBENCH_INLINE vwords high_bits(const uint8_t* p) {
  const __m512i bytes = _mm512_shuffle_epi8(_mm512_set1_epi64(load<int64_t>(p)), __m512i((lane_index() >> 1) * 0x01010101));
  return vwords(bytes) >> each_four(0, 2, 4, 6) & 0xFF00;
}

// The four seven-bit fields in the upper or lower half of each 64 bits.
QBENCH_INLINE vwords seven_bit_fields(__m512i v, bool upper) {
  return pick_within_64(v, each_four(0x100, 0x100, 0x201, 0x302) + uint16_t(upper * 0x404)) >> each_four(0, 7, 6, 5);
}

QBENCH_INLINE vint sixteen_nibbles(const uint8_t* p) {
  return look_up_bits(vint(_mm512_set1_epi64(load<int64_t>(p))), lane_index() >> 3) >> (lane_index() & 7) * 4;
}
#endif

QBENCH_INLINE unsigned nibble(const uint8_t* bytes, unsigned i) { return bytes[i / 2] >> i % 2 * 4 & 15; }

// scale 2, and then for each 32 weights: points 4, four sign fields of 7 bits and a scale 4
struct IQ2_XXS {
  static constexpr int kBytes = 66, kPoints = 256, kWidth = 8, kSignFields = 128, kSubBlock = 32;
  static constexpr float kUnit = 0.125f;

  static QBENCH_INLINE unsigned point(const uint8_t* block, unsigned p) { return block[2 + p / 4 * 8 + p % 4]; }
  static QBENCH_INLINE unsigned signs(const uint8_t* block, unsigned g) {
    return load<uint32_t>(block + 6 + g / 4 * 8) >> g % 4 * 7 & 127;
  }
  static QBENCH_INLINE unsigned scale(const uint8_t* block, unsigned sub) { return block[9 + 8 * sub] >> 4; }

#if defined(__AVX512F__)
  static QBENCH_INLINE vwords points(const uint8_t* block, int) {
    return pick_within_64(load<__m512i>(block + 2), each_four(0, 1, 2, 3));
  }
  static QBENCH_INLINE vwords all_signs(const uint8_t* block) { return seven_bit_fields(load<__m512i>(block + 2), true); }
  static QBENCH_INLINE vint scales(const uint8_t* block) {
    return look_up_bits(load<vint>(block + 2), 2 * lane_index() + 1) >> 28;
  }
#endif
};

// scale 2, points of 9 bits under sign fields of 7 bits 64, scales 8
struct IQ2_XS {
  static constexpr int kBytes = 74, kPoints = 512, kWidth = 8, kSignFields = 128, kSubBlock = 16;
  static constexpr float kUnit = 0.125f;

  static QBENCH_INLINE unsigned point(const uint8_t* block, unsigned p) { return load<uint16_t>(block + 2 + 2 * p) & 511; }
  static QBENCH_INLINE unsigned signs(const uint8_t* block, unsigned g) { return load<uint16_t>(block + 2 + 2 * g) >> 9; }
  static QBENCH_INLINE unsigned scale(const uint8_t* block, unsigned sub) { return nibble(block + 66, sub); }

#if defined(__AVX512F__)
  static QBENCH_INLINE vwords points(const uint8_t* block, int) { return load<vwords>(block + 2); }
  static QBENCH_INLINE vwords all_signs(const uint8_t* block) { return load<vwords>(block + 2) >> 9; }
  static QBENCH_INLINE vint scales(const uint8_t* block) { return sixteen_nibbles(block + 66); }
#endif
};

// scale 2, points' low bytes 32, signs 32, points' two high bits 8, scales 8
struct IQ2_S {
  static constexpr int kBytes = 82, kPoints = 1024, kWidth = 8, kSignFields = 256, kSubBlock = 16;
  static constexpr float kUnit = 0.125f;

  static QBENCH_INLINE unsigned point(const uint8_t* block, unsigned p) {
    return block[2 + p] | (block[66 + p / 4] << (8 - p % 4 * 2) & 0x300);
  }
  static QBENCH_INLINE unsigned signs(const uint8_t* block, unsigned g) { return block[34 + g]; }
  static QBENCH_INLINE unsigned scale(const uint8_t* block, unsigned sub) { return nibble(block + 74, sub); }

#if defined(__AVX512F__)
  static QBENCH_INLINE vwords points(const uint8_t* block, int) { return bytes_to_words(block + 2) | high_bits(block + 66); }
  static QBENCH_INLINE vwords all_signs(const uint8_t* block) { return bytes_to_words(block + 34); }
  static QBENCH_INLINE vint scales(const uint8_t* block) { return sixteen_nibbles(block + 74); }
#endif
};

// scale 2, points 64, and then for each 32 weights: four sign fields of 7 bits and a scale 4
struct IQ3_XXS {
  static constexpr int kBytes = 98, kPoints = 256, kWidth = 4, kSignFields = 128, kSubBlock = 32;
  static constexpr float kUnit = 0.25f;

  static QBENCH_INLINE unsigned point(const uint8_t* block, unsigned p) { return block[2 + p]; }
  static QBENCH_INLINE unsigned signs(const uint8_t* block, unsigned g) {
    return load<uint32_t>(block + 66 + g / 4 * 4) >> g % 4 * 7 & 127;
  }
  static QBENCH_INLINE unsigned scale(const uint8_t* block, unsigned sub) { return block[69 + 4 * sub] >> 4; }

#if defined(__AVX512F__)
  static QBENCH_INLINE vwords points(const uint8_t* block, int half) { return load<vwords>(block + 2) >> 8 * half; }
  static QBENCH_INLINE vwords all_signs(const uint8_t* block) {
    return seven_bit_fields(_mm512_cvtepu32_epi64(load<__m256i>(block + 66)), false);
  }
  static QBENCH_INLINE vint scales(const uint8_t* block) {
    return vint(_mm512_broadcast_i64x4(load<__m256i>(block + 66))) >> 28;
  }
#endif
};

// scale 2, points' low bytes 64, points' high bits 8, signs 32, scales 4
struct IQ3_S {
  static constexpr int kBytes = 110, kPoints = 512, kWidth = 4, kSignFields = 256, kSubBlock = 32;
  static constexpr float kUnit = 1;

  static QBENCH_INLINE unsigned point(const uint8_t* block, unsigned p) {
    return block[2 + p] | (block[66 + p / 8] << (8 - p % 8) & 0x100);
  }
  static QBENCH_INLINE unsigned signs(const uint8_t* block, unsigned g) { return block[74 + g]; }
  static QBENCH_INLINE unsigned scale(const uint8_t* block, unsigned sub) { return nibble(block + 106, sub); }

#if defined(__AVX512F__)
  static QBENCH_INLINE vwords points(const uint8_t* block, int half) {
    const vwords both = load<vwords>(block + 2), high = high_bits(block + 66);
    return half ? both >> 8 | (high >> 1 & 0x100) : (both & 0xFF) | high;
  }
  static QBENCH_INLINE vwords all_signs(const uint8_t* block) { return bytes_to_words(block + 74); }
  static QBENCH_INLINE vint scales(const uint8_t* block) {
    return splat(load<int32_t>(block + 106)) >> (lane_index() & 7) * 4;
  }
#endif
};

}  // namespace qbench::QBENCH_ISA
