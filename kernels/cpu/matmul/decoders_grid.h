// The decoder of the IQ2 and IQ3 types. `grid_fields.h` says where each keeps its points, signs and scales.
#pragma once

#include "matmul/decoders_grouped.h"
#include "matmul/grid_fields.h"

namespace qbench::QBENCH_ISA {

// A scale, a sub-block's and a magnitude have at most 22 bits together, so no product rounds, whatever their order.
template <class Type>
struct SubScales {
  alignas(64) float values[16] = {};

  constexpr SubScales() {
    for (int s = 0; s < 16; ++s) values[s] = (2 * s + 1) * Type::kUnit;
  }
};
template <class Type>
inline constexpr SubScales<Type> kSubScales;

#if defined(__AVX512F__)

// table[index % kCount] for 32 indices, by permuting registers, which is several times faster than a gather.
template <int kCount>
QBENCH_INLINE vwords look_up_words(const uint16_t* table, vwords index) {
  if constexpr (kCount == 64) {
    return vwords(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(index), load<__m512i>(table + 32)));
  } else {
    constexpr uint16_t kHalf = kCount / 2;
    return vwords(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(index), _mm512_set1_epi16(kHalf)),
                                          __m512i(look_up_words<kHalf>(table, index)),
                                          __m512i(look_up_words<kHalf>(table + kHalf, index))));
  }
}

// Turns a whole block into four-bit codes, which then cost what int4's do.
template <class Type>
struct Grid : PairedNibbles {
  static constexpr int kStep = 256, kBytes = Type::kBytes;
  alignas(64) uint8_t codes[128];
  alignas(64) float scales[16];
  const float* levels;

  // Each of a word's lowest four bits, as the top bit of a nibble.
  static QBENCH_INLINE vwords sign_nibbles(vwords bits) {
    struct Table {
      uint16_t values[32] = {};
      constexpr Table() {
        for (int i = 0; i < 32; ++i) values[i] = (i & 1) << 3 | (i & 2) << 6 | (i & 4) << 9 | (i & 8) << 12;
      }
    };
    static constexpr Table table;
    return vwords(_mm512_permutexvar_epi16(__m512i(bits), load<__m512i>(table.values)));
  }

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    const uint8_t* block = row.data + kBytes * i;
    const Codebook& book = *row.codebook;
    vwords first = look_up_words<Type::kPoints>(book.ranks, Type::points(block, 0)), last;
    if constexpr (Type::kWidth == 8) {
      last = first >> 2 & 0x3333;
      first &= 0x3333;
    } else {
      last = look_up_words<Type::kPoints>(book.ranks, Type::points(block, 1));
    }
    vwords signs = Type::all_signs(block);
    if constexpr (Type::kSignFields == 128) signs = look_up_words<128>(book.sign_bits, signs);
    first |= sign_nibbles(signs);
    last |= sign_nibbles(signs >> 4);
    store(codes, _mm512_unpacklo_epi16(__m512i(first), __m512i(last)));
    store(codes + 64, _mm512_unpackhi_epi16(__m512i(first), __m512i(last)));
    store(scales, look_up(load<vfloat>(kSubScales<Type>.values), Type::scales(block)) * splat_half(block));
    keep_in_memory(codes);
    keep_in_memory(scales);
    levels = book.levels;
  }

  QBENCH_INLINE vfloat get(int v) const {
    // Unpacking works within 16 bytes, so of each four vectors two are in either half of `codes`.
    const vint bits = codes_at(codes + v / 2 % 2 * 64 + v / 4 * 16 + v % 2 * 8);
    return look_up(load<vfloat>(levels) * scales[16 * v / Type::kSubBlock], bits);
  }
};

#else

// Loads each point, and its signs, as floats. A quarter of a block at a time keeps the unrolled code short.
template <class Type>
struct Grid : Decoder {
  static constexpr int kStep = 64, kBytes = Type::kBytes / 4;
  const uint8_t* block;
  const Codebook* book;
  uint64_t quarter;

  QBENCH_INLINE void open(const Row& row, uint64_t i) {
    block = row.data + Type::kBytes * (i / 4);
    book = row.codebook;
    quarter = i % 4;
  }

  QBENCH_INLINE vfloat get(int v) const {
    const uint64_t at = kStep * quarter + kLanes * v;
    const auto point = [&](int next) {
      return book->points + Type::kWidth * Type::point(block, kStep / Type::kWidth * quarter + kLanes * v / Type::kWidth + next);
    };
    vfloat sizes;
    if constexpr (Type::kWidth < kLanes) {
#if defined(__AVX2__)
      sizes = _mm256_loadu2_m128(point(1), point(0));
#endif
    } else {
      sizes = load<vfloat>(point(0) + at % Type::kWidth);
    }
    const vuint signs = load<vuint>(book->sign_masks[Type::signs(block, 8 * quarter + kLanes * v / 8)] + at % 8);
    const unsigned sub = kStep / Type::kSubBlock * quarter + kLanes * v / Type::kSubBlock;
    return vfloat(vuint(sizes) ^ signs) * (splat(kSubScales<Type>.values[Type::scale(block, sub)]) * splat_half(block));
  }
};

#endif

}  // namespace qbench::QBENCH_ISA
