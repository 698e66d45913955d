// The decoder of the IQ2 and IQ3 types. `grid_fields.h` says where each keeps its points, signs and scales.
#pragma once

#include "matmul/decoders_grouped.h"
#include "matmul/grid_fields.h"

namespace qbench::QBENCH_ISA {

// A step is as many groups as a register has words.
template <class Type, class Base>
struct GridStep : Base {
  static constexpr int kStep = 16 * kLanes, kBytes = Type::kBytes * kStep / 256;
  alignas(64) float scales[kLanes];
  const Codebook* book;

  struct Fields {
    vword first, second, signs;
  };

  QBENCH_INLINE Fields open_fields(const Row& row, uint64_t i) {
    const uint8_t* block = row.data + Type::kBytes * (i / (256 / kStep));
    const uint64_t g = i % (256 / kStep) * (kStep / 8);
    // The two scales and a magnitude have at most 22 bits together, so no product rounds, whatever their order.
    const vfloat sub_scales = to_float(Type::scales(block, g) & 15) * (2 * Type::kUnit) + Type::kUnit;
    store(scales, sub_scales * splat_half(block));
    keep_in_memory(scales);
    book = row.codebook;
    return {Type::points(block, g, 0), Type::points(block, g, 1), Type::signs(block, g)};
  }

  QBENCH_INLINE float scale(int v) const { return scales[kLanes * v / 16 | (Type::kSubBlock == 32)]; }
};

#if defined(__AVX512F__)

// table[index % kCount] for 32 indices, by permuting registers where a gather would take a load for each.
template <int kCount>
QBENCH_INLINE vword look_up_words(const uint16_t* table, vword index) {
  if constexpr (kCount == 64) {
    return vword(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(index), load<__m512i>(table + 32)));
  } else {
    constexpr uint16_t kHalf = kCount / 2;
    return vword(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(index), _mm512_set1_epi16(kHalf)),
                                         __m512i(look_up_words<kHalf>(table, index)),
                                         __m512i(look_up_words<kHalf>(table + kHalf, index))));
  }
}

// Each of a word's lowest four bits, as the top bit of a nibble.
QBENCH_INLINE vword sign_nibbles(vword bits) {
  struct Table {
    uint16_t values[32] = {};
    constexpr Table() {
      for (int i = 0; i < 32; ++i) values[i] = (i & 1) << 3 | (i & 2) << 6 | (i & 4) << 9 | (i & 8) << 12;
    }
  };
  static constexpr Table table;
  return vword(_mm512_permutexvar_epi16(__m512i(bits), load<__m512i>(table.values)));
}

// Turns a whole block into four-bit codes, which then cost what int4's do.
template <class Type>
struct Grid : GridStep<Type, PairedNibbles> {
  alignas(64) uint8_t codes[128];

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    auto [first, second, signs] = this->open_fields(row, i);
    first = look_up_words<Type::kPoints>(this->book->ranks, first);
    if constexpr (Type::kWidth == 8) {
      second = first >> 2 & 0x3333;
      first &= 0x3333;
    } else {
      second = look_up_words<Type::kPoints>(this->book->ranks, second);
    }
    if constexpr (Type::kSignFields == 128) signs = look_up_words<128>(this->book->sign_bits, signs);
    first |= sign_nibbles(signs);
    second |= sign_nibbles(signs >> 4);
    store(codes, _mm512_unpacklo_epi16(__m512i(first), __m512i(second)));
    store(codes + 64, _mm512_unpackhi_epi16(__m512i(first), __m512i(second)));
    keep_in_memory(codes);
  }

  QBENCH_INLINE vfloat get(int v) const {
    // Unpacking works within 16 bytes, so of each four vectors two are in either half of `codes`.
    const vint bits = this->codes_at(codes + v / 2 % 2 * 64 + v / 4 * 16 + v % 2 * 8);
    return look_up(load<vfloat>(this->book->levels) * this->scale(v), bits);
  }
};

#else

// Loads each point, and its signs, as floats.
template <class Type>
struct Grid : GridStep<Type, Decoder> {
  // For each group, where its floats start.
  alignas(32) uint16_t first[2 * kLanes], second[2 * kLanes], signs[2 * kLanes];

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    constexpr uint16_t kMask = Type::kPoints - 1, kWidth = Type::kWidth;
    const auto fields = this->open_fields(row, i);
    store(first, (fields.first & kMask) * kWidth);
    store(signs, fields.signs * 8);
    keep_in_memory(first);
    keep_in_memory(signs);
    if constexpr (kWidth == 4) {
      store(second, (fields.second & kMask) * kWidth);
      keep_in_memory(second);
    }
  }

  QBENCH_INLINE vfloat sizes(int g, [[maybe_unused]] int at) const {
    const float* points = this->book->points;
    if (Type::kWidth == 8) return load<vfloat>(points + first[g] + at);
#if defined(__AVX2__)
    return _mm256_loadu2_m128(points + second[g], points + first[g]);
#else
    return load<vfloat>(points + (at ? second : first)[g]);
#endif
  }

  QBENCH_INLINE vfloat get(int v) const {
    const int g = kLanes * v / 8, at = kLanes * v % 8;
    return vfloat(vuint(sizes(g, at)) ^ load<vuint>(this->book->sign_masks + signs[g] + at)) * this->scale(v);
  }
};

#endif

}  // namespace qbench::QBENCH_ISA
