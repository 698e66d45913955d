// The four- and five-bit layouts with a scale for each 32 weights, as the integer kernel reads them. See
// `integer.cpp` for what each must provide.
//
// A step is eight blocks. Each takes two neighbouring lanes. On AVX-512 one has its low nibbles and the other its high
// ones. On AVX2, where high nibbles must be shifted down, each has both nibbles of eight bytes, which halves the shifts.
#pragma once

#include "matmul/bytes.h"
#include "matmul/decoders_ggml.h"
#include "matmul/decoders_grouped.h"
#include "matmul/decoders_uneven.h"

namespace qbench::QBENCH_ISA {

// Blocks lie kStride bytes apart, with their 16 bytes of nibbles at kNibblesAt.
template <int kStride, int kNibblesAt>
struct EightBlocks {
  static constexpr int kBytes = 8 * kStride;

  static constexpr int block_of(int lane) { return lane / 2 % 2 * 4 + lane / 4; }
  static constexpr int byte_of(int lane, int j) { return kLanes == 16 ? j : lane % 2 * 8 + j % 8; }
  static constexpr int nibble_of(int lane, int j) { return kLanes == 16 ? lane % 2 : j / 8; }

  // A weight's column, where a byte holds weights i and i + 16, or two neighbours.
  static constexpr int split_column(int lane, int j) {
    return 32 * block_of(lane) + byte_of(lane, j) + 16 * nibble_of(lane, j);
  }
  static constexpr int paired_column(int lane, int j) {
    return 32 * block_of(lane) + 2 * byte_of(lane, j) + nibble_of(lane, j);
  }

  const uint8_t* blocks;
  int part;

  QBENCH_INLINE EightBlocks(const Row& row, int64_t i, int part) : blocks(row.data + kBytes * i), part(part) {}

#if defined(__AVX512F__)
  // Two loads cover four blocks. This is where they hold the 16-bit word that starts at `byte`.
  static constexpr uint32_t word_at(int byte) { return (byte < 64 ? byte : byte + 128 - 4 * kStride) / 2; }

  QBENCH_INLINE vuint words_of_four(int first, const PerLane& index) const {
    return pick_words(blocks + first * kStride, blocks + (first + 4) * kStride - 64, index[0]);
  }
#endif

  QBENCH_INLINE vuint four_blocks(int first) const {
    const uint8_t* bytes = blocks + first * kStride + kNibblesAt;
    if (kStride == 16) return runs_of_32(bytes, 32, part);
#if defined(__AVX512F__)
    static constexpr PerLane index = [](int lane) {
      const int byte = lane / 4 * kStride + kNibblesAt + lane % 4 * 4;
      return word_at(byte) | word_at(byte + 2) << 16;
    };
    if (kStride % 2 == 0) return words_of_four(first, index);
#endif
    return chunks(bytes, [](int chunk) { return chunk * kStride; }, part);
  }

  template <int kVector, class Field>
  QBENCH_INLINE vuint nibbles() const {
#if defined(__AVX512F__)
    return Field::of(pick_lanes<kVector>(four_blocks(0), four_blocks(4)));
#else
    return alternate_lanes<kVector % 2>(four_blocks(0), four_blocks(4)) >> kVector / 2 * 4 & 15 * kEachOfFour;
#endif
  }

  // From a value for each block to one for each lane.
  QBENCH_INLINE vuint to_lanes(__m256i values) const {
    static constexpr PerLane own = [](int lane) { return block_of(lane); };
    return spread(values, own[part]);
  }

  // The four bytes at kAt in each lane's block.
  template <int kAt>
  QBENCH_INLINE vuint heads() const {
#if defined(__AVX512F__)
    static constexpr PerLane index = [](int lane) {
      return word_at(lane / 4 * kStride + kAt) | word_at(lane / 4 * kStride + kAt + 2) << 16;
    };
    if (kStride % 2 == 0) return pick_lanes<0>(words_of_four(0, index), words_of_four(4, index));
#endif
    const auto starts = [](int chunk) { return chunk * kStride; };
    // No load may pass its block's end.
    constexpr int kLane = kAt + 16 > kStride ? 3 : 0;
    const uint8_t* first = blocks + kAt - 4 * kLane;
    return pick_lanes<kLane>(chunks(first, starts, part), chunks(first + 4 * kStride, starts, part));
  }
};

// The float16 in each lane's lower or upper half.
QBENCH_INLINE vfloat widen_half(vuint v, bool upper) {
#if defined(__AVX512F__)
  static constexpr PerLane lower = [](int lane) { return 4 * lane | (4 * lane + 2) << 16; };
  const __m512i packed = _mm512_permutexvar_epi16(__m512i(lower[0] + (upper ? 0x10001u : 0u)), __m512i(v));
  return _mm512_cvtph_ps(_mm512_castsi512_si256(packed));
#else
  static constexpr PerLane order = [](int lane) { return 0x05040100 + (lane % 2 * 8 + (lane & 2)) * kEachOfFour; };
  const __m256i packed = _mm256_permute4x64_epi64(__m256i(pick_bytes(v, order[0])), 0xD8);
  return _mm256_cvtph_ps(upper ? _mm256_extracti128_si256(packed, 1) : _mm256_castsi256_si128(packed));
#endif
}

// q4_0, q4_1, q5_0 and q5_1.
template <bool kFifthBit, bool kOffset, int kHead = 2 + 2 * kOffset + 4 * kFifthBit>
struct SmallBlockCodes : EightBlocks<kHead + 16, kHead> {
  using Base = EightBlocks<kHead + 16, kHead>;
  using Base::Base, Base::part;
  using Field = Fields<4, kFieldsStay && !kFifthBit>;
  static constexpr int kLargest = kFifthBit ? 31 : 15;
  static constexpr float kUnit = 1;

  static constexpr int column(int lane, int j) { return Base::split_column(lane, j); }

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    const vuint four = Base::template nibbles<kVector, Field>();
    if (!kFifthBit) return four;
    static constexpr PerLane own = [](int lane) { return (lane % 4 * 4 + column(lane, 4 * kVector) % 32 / 8) * kEachOfFour; };
    const vuint bits = pick_bytes(Base::template heads<kFifthBit ? kHead - 4 : 0>(), own[part]);
    constexpr uint32_t kWanted = 0x08040201u << kVector % 2 * 4;
#if defined(__AVX512F__)
    const __mmask64 set = _mm512_test_epi8_mask(__m512i(bits), _mm512_set1_epi32(kWanted));
    return vuint(_mm512_mask_add_epi8(__m512i(four), set, __m512i(four), _mm512_set1_epi8(16)));
#else
    const __m256i set = _mm256_cmpeq_epi8(__m256i(bits & kWanted), _mm256_set1_epi32(kWanted));
    return four | (vuint(set) & 16 * kEachOfFour);
#endif
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    const vuint halves = Base::template heads<0>();
    const vfloat scales = widen_half(halves, false);
    if (kOffset) return (dot * scales + total * widen_half(halves, true)) * unit;
    return (dot - (kFifthBit ? 16.0f : 8.0f) * total) * unit * scales;
  }
};

template <bool kOffset>
struct Q4Codes : SmallBlockCodes<false, kOffset> {
  using SmallBlockCodes<false, kOffset>::SmallBlockCodes;
  using Tail = Q4<kOffset>;
};

template <bool kOffset>
struct Q5Codes : SmallBlockCodes<true, kOffset> {
  using SmallBlockCodes<true, kOffset>::SmallBlockCodes;
  using Tail = Q5<kOffset>;
};

struct Int4Codes : EightBlocks<16, 0> {
  using Tail = Grouped<Int4Group, 32, true>;
  using Field = Fields<4>;
  static constexpr int kLargest = 15;
  static constexpr float kUnit = 1;
  const uint8_t *scales, *zeros;

  static constexpr int column(int lane, int j) { return paired_column(lane, j); }

  QBENCH_INLINE Int4Codes(const Row& row, int64_t i, int part)
      : EightBlocks(row, i, part), scales(row.scales + 16 * i), zeros(row.zeros + 4 * i) {}

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    return nibbles<kVector, Field>();
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    static constexpr PerLane from = [](int lane) { return 4 * block_of(lane); };
    const vfloat zero = to_float(vint(vuint(splat(load<int32_t>(zeros))) >> from[part] & 15));
    return (dot - zero * total) * unit * vfloat(to_lanes(__m256i(_mm256_cvtph_ps(load<__m128i>(scales)))));
  }
};

// An E2M1 value, doubled, is an integer from -12 to 12.
template <int kStride, int kNibblesAt>
struct E2M1Codes : EightBlocks<kStride, kNibblesAt> {
  using EightBlocks<kStride, kNibblesAt>::EightBlocks;
  using Field = Fields<4, false>;
  static constexpr int kLargest = 24;

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    static constexpr uint8_t plus_12[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return pick_bytes(repeat_16(plus_12), this->template nibbles<kVector, Field>());
  }
};

template <bool kInline>
struct MxCodes : E2M1Codes<16 + kInline, 0> {
  using Base = E2M1Codes<16 + kInline, 0>;
  using Tail = Grouped<MxGroup<kInline>, 32, true>;
  static constexpr float kUnit = 0.5f;
  const uint8_t* exponents;

  static constexpr int column(int lane, int j) { return Base::paired_column(lane, j); }

  QBENCH_INLINE MxCodes(const Row& row, int64_t i, int part)
      : Base(row, i, part), exponents(kInline ? nullptr : row.scales + 8 * i) {}

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    vuint bytes;
    if constexpr (kInline) {
      bytes = Base::template heads<13>() >> 24;
    } else {
      static constexpr PerLane own = [](int lane) { return byte_list(Base::block_of(lane)); };
      bytes = pick_bytes(repeat_8(exponents), own[Base::part]);
    }
    // Exponent 0 is a subnormal. Exponent 255 reads as infinity, and times zero that is the NaN that it stands for.
    const vfloat power = vfloat(larger(vint(bytes << 23), splat(0x400000)));
    return (dot - 12.0f * total) * unit * (power * 0.0f + power);
  }
};

struct GgmlMxCodes : E2M1Codes<17, 1> {
  using E2M1Codes::E2M1Codes;
  using Tail = GgmlMxfp4;
  static constexpr float kUnit = 1;

  static constexpr int column(int lane, int j) { return split_column(lane, j); }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    // 2^(exponent - 128), which is a subnormal for 0 and 1.
    const vint exponents = vint(heads<0>() & 255);
    return (dot - 12.0f * total) * unit * vfloat(larger((exponents - 1) * (1 << 23), (exponents + 1) << 21));
  }
};

}  // namespace qbench::QBENCH_ISA
