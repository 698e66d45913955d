// IQ1_S and IQ1_M. Each comment lists a block's fields in order, with their sizes in bytes.
//
// Eight weights are a point of a grid plus or minus 1/8, under a three-bit scale s that stands for 2s + 1. From group g
// on, each type fills a register with a lane for each group:
//
//   tops(block, g)     the point's three high bits, under the sign of its shift
//   scales(block, g)   s
//
// The bits above either may hold anything.
#pragma once

#include "matmul/grid_fields.h"

namespace qbench::QBENCH_ISA {

// Each 16-bit word in Times lanes.
template <int Times>
QBENCH_INLINE vint repeated_words(const uint8_t* p) {
#if defined(__AVX512F__)
  if constexpr (Times == 4) return vint(look_up(vfloat(_mm512_cvtepu16_epi32(_mm256_set1_epi64x(load<int64_t>(p)))),
                                                lane_index() >> 2));
#endif
  if constexpr (Times >= kLanes) return splat(int32_t(load<uint16_t>(p)));
  return splat(load<int32_t>(p)) >> lane_index() / Times * 16;
}

// scale 2, points' low bytes 32, and then for each 32 weights: four points' high bits, a scale and a sign 2
struct IQ1_S {
  static constexpr int kBytes = 50, kPointsAt = 2;

  static QBENCH_INLINE float unit(const uint8_t* block) { return half_at(block); }
  static QBENCH_INLINE vint tops(const uint8_t* block, uint64_t g) {
    const vint words = repeated_words<4>(block + 34 + g / 2);
    return (words >> (lane_index() & 3) * 3 & 7) | (words >> 12 & 8);
  }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) {
    return repeated_words<4>(block + 34 + g / 2) >> 12;
  }
};

// points' low bytes 32, their high bits and signs 16, and then for each 64 weights: four scales and a nibble of the
// block's scale 2
struct IQ1_M {
  static constexpr int kBytes = 56, kPointsAt = 0;

  static QBENCH_INLINE float unit(const uint8_t* block) {
    // The product moves each word's top nibble to its place among the highest 16 bits.
    return half_table.values[(load<uint64_t>(block + 48) >> 12 & 0x000F000F000F000F) * 0x0001001001001000 >> 48];
  }
  static QBENCH_INLINE vint tops(const uint8_t* block, uint64_t g) { return nibbles(block + 32 + g / 2); }
  static QBENCH_INLINE vint scales(const uint8_t* block, uint64_t g) {
    return repeated_words<8>(block + 48 + g / 8 * 2) >> ((lane_index() + int(g)) >> 1 & 3) * 3;
  }
};

template <class Type>
struct ShiftedGrid : Decoder {
  static constexpr int kStep = 128, kBytes = Type::kBytes / 2;
  // For each group.
  alignas(64) uint32_t starts[16];
  alignas(64) float scales[16];
  const int8_t* points;

  QBENCH_INLINE void open(const Row& row, uint64_t i) {
    const uint8_t* block = row.data + Type::kBytes * (i / 2);
    const float eighth = Type::unit(block) * 0.125f;
    QBENCH_UNROLL
    for (int at = 0; at < 16; at += kLanes) {
      const uint64_t g = i % 2 * 16 + at;
      store(starts + at, (widen_unsigned(block + Type::kPointsAt + g) | (Type::tops(block, g) & 15) << 8) * 8);
      store(scales + at, to_float((Type::scales(block, g) & 7) * 2 + 1) * eighth);
    }
    keep_in_memory(starts);
    keep_in_memory(scales);
    points = row.codebook->shifted;
  }

  QBENCH_INLINE vfloat get(int v) const {
    const int g = kLanes * v / 8;
#if defined(__AVX512F__)
    const __m128i both = _mm_set_epi64x(load<int64_t>(points + starts[g + 1]), load<int64_t>(points + starts[g]));
    return to_float(vint(_mm512_cvtepi8_epi32(both))) * scales[g];
#else
    return to_float(widen_signed(points + starts[g] + kLanes * v % 8)) * scales[g];
#endif
  }
};

}  // namespace qbench::QBENCH_ISA
