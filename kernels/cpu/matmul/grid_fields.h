// Where the IQ2 and IQ3 types keep their fields. Each comment lists them in order, with their sizes in bytes.
//
// A block is an fp16 scale and 32 groups of eight weights. A group is one point of a grid, or two points of four, and a
// field of signs. kSubBlock weights share a four-bit scale s, which stands for (2s + 1) * kUnit. From group g on, each
// type fills a register with:
//
//   points(block, g, half)   a word for each group: its point, or the first or second of its two
//   signs(block, g)          a word for each group
//   scales(block, g)         a lane for each two groups. A scale of 32 weights need only be in its odd lane.
//
// The bits above a point or a scale may hold anything.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

using vpair = uint64_t __attribute__((vector_size(4 * kLanes)));

// The same four words in every 64 bits.
QBENCH_INLINE vword each_four(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  return vword(vpair{} + (a | b << 16 | c << 32 | d << 48));
}

// bytes_to_words: a word for each byte.
// each_twice: each 32 bits in two lanes.
// from_bytes: the bytes that `index` numbers, within their own 64 bits. A number with its top bit set gives 0.

#if defined(__AVX512F__)
QBENCH_INLINE vword bytes_to_words(const uint8_t* p) { return vword(_mm512_cvtepu8_epi16(load<__m256i>(p))); }
QBENCH_INLINE vint each_twice(const uint8_t* p) {
  return vint(look_up(_mm512_castps256_ps512(load<__m256>(p)), lane_index() >> 1));
}
QBENCH_INLINE vword from_bytes(vint v, vword index) {
  return vword(_mm512_shuffle_epi8(__m512i(v), __m512i(vint(index) + (lane_index() & 2) * 0x04040404)));
}
#elif defined(__AVX2__)
QBENCH_INLINE vword bytes_to_words(const uint8_t* p) { return vword(_mm256_cvtepu8_epi16(load<__m128i>(p))); }
QBENCH_INLINE vint each_twice(const uint8_t* p) {
  return vint(_mm256_permutevar8x32_epi32(_mm256_castsi128_si256(load<__m128i>(p)), __m256i(lane_index() >> 1)));
}
QBENCH_INLINE vword from_bytes(vint v, vword index) {
  return vword(_mm256_shuffle_epi8(__m256i(v), __m256i(vint(index) + (lane_index() & 2) * 0x04040404)));
}
#else
QBENCH_INLINE vword bytes_to_words(const uint8_t* p) {
  using bytes = uint8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<bytes>(p), vword);
}
QBENCH_INLINE vint each_twice(const uint8_t* p) {
  const int32_t first = load<int32_t>(p), second = load<int32_t>(p + 4);
  return vint{first, first, second, second};
}
QBENCH_INLINE vword from_bytes(vint v, vword index) {
  using bytes = uint8_t __attribute__((vector_size(16)));
  vpair picked{};
  QBENCH_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (const int from = bytes(index)[i]; from < 8) picked |= (vpair(v) >> 8 * from & 255) << 8 * i;
  }
  return vword(picked);
}
#endif

// A nibble in each lane, in order.
QBENCH_INLINE vint nibbles(const uint8_t* p) {
#if defined(__AVX512F__)
  return vint(look_up(vfloat(_mm512_set1_epi64(load<int64_t>(p))), lane_index() >> 3)) >> (lane_index() & 7) * 4;
#elif defined(__AVX2__)
  return splat(load<int32_t>(p)) >> lane_index() * 4;
#else
  return vint{p[0], p[0] >> 4, p[1], p[1] >> 4};
#endif
}

// Two bits for each word, from four to a byte, at bits 8 and 9. Words are shifted by multiplying, as AVX2 must.
QBENCH_INLINE vword high_bits(const uint8_t* p) {
  uint64_t bytes = 0;
  __builtin_memcpy(&bytes, p, kLanes / 2);
  const vpair own = (vpair{} + bytes) >> (vpair(lane_index()) & 0xFF) * 4;
  return from_bytes(vint(own), each_four(0x8000, 0x8000, 0x8000, 0x8000)) * each_four(256, 64, 16, 4) & 0x300;
}

// The four seven-bit fields that start the upper half of each 64 bits.
QBENCH_INLINE vword seven_bit_fields(vint v) {
  return from_bytes(v, each_four(0x504, 0x504, 0x605, 0x706)) * each_four(512, 4, 8, 16) >> 9;
}

template <int Bytes, int Points, int Width, int SignFields, int SubBlock>
struct GridType {
  static constexpr int kBytes = Bytes, kPoints = Points, kWidth = Width, kSignFields = SignFields, kSubBlock = SubBlock;
  static constexpr float kUnit = 0.125f;
};

// scale 2, and then for each 32 weights: points 4, four sign fields of 7 bits and a scale 4
struct IQ2_XXS : GridType<66, 256, 8, 128, 32> {
  static QBENCH_INLINE vint subs(const uint8_t* block, uint64_t g) { return load<vint>(block + 2 + 2 * g); }

  static QBENCH_INLINE vword points(const uint8_t* block, uint64_t g, int) {
    return from_bytes(subs(block, g), each_four(0x8000, 0x8001, 0x8002, 0x8003));
  }
  static QBENCH_INLINE vword signs(const uint8_t* block, uint64_t g) { return seven_bit_fields(subs(block, g)); }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) { return subs(block, g) >> 28; }
};

// scale 2, points of 9 bits under sign fields of 7 bits 64, scales 8
struct IQ2_XS : GridType<74, 512, 8, 128, 16> {
  static QBENCH_INLINE vword points(const uint8_t* block, uint64_t g, int) { return load<vword>(block + 2 + 2 * g); }
  static QBENCH_INLINE vword signs(const uint8_t* block, uint64_t g) { return points(block, g, 0) >> 9; }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) { return nibbles(block + 66 + g / 4); }
};

// scale 2, points' low bytes 32, signs 32, points' two high bits 8, scales 8
struct IQ2_S : GridType<82, 1024, 8, 256, 16> {
  static QBENCH_INLINE vword points(const uint8_t* block, uint64_t g, int) {
    return bytes_to_words(block + 2 + g) | high_bits(block + 66 + g / 4);
  }
  static QBENCH_INLINE vword signs(const uint8_t* block, uint64_t g) { return bytes_to_words(block + 34 + g); }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) { return nibbles(block + 74 + g / 4); }
};

// scale 2, points 64, and then for each 32 weights: four sign fields of 7 bits and a scale 4
struct IQ3_XXS : GridType<98, 256, 4, 128, 32> {
  static constexpr float kUnit = 0.25f;

  static QBENCH_INLINE vword points(const uint8_t* block, uint64_t g, int half) {
    return load<vword>(block + 2 + 2 * g) >> 8 * half;
  }
  static QBENCH_INLINE vword signs(const uint8_t* block, uint64_t g) {
    return seven_bit_fields(each_twice(block + 66 + g));
  }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) { return each_twice(block + 66 + g) >> 28; }
};

// scale 2, points' low bytes 64, points' high bits 8, signs 32, scales 4
struct IQ3_S : GridType<110, 512, 4, 256, 32> {
  static constexpr float kUnit = 1;

  static QBENCH_INLINE vword points(const uint8_t* block, uint64_t g, int half) {
    const vword both = load<vword>(block + 2 + 2 * g), high = high_bits(block + 66 + g / 4);
    return half ? both >> 8 | (high >> 1 & 0x100) : (both & 0xFF) | high;
  }
  static QBENCH_INLINE vword signs(const uint8_t* block, uint64_t g) { return bytes_to_words(block + 74 + g); }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) {
    return splat(int32_t(load<uint32_t>(block + 106) >> g)) >> (lane_index() >> 1) * 4;
  }
};

}  // namespace qbench::QBENCH_ISA
