// GGML's four-bit types with uneven levels. Each comment lists a block's fields in order, with their sizes in bytes.
#pragma once

#include "matmul/decoders_grouped.h"

namespace qbench::QBENCH_ISA {

// Runs of 16 bytes that each hold 32 codes, the first 16 in the low nibbles.
template <int kRuns>
struct Levels : Decoder {
  static constexpr int kStep = 32 * kRuns;

#if defined(__AVX2__) && !defined(__AVX512F__)
  // A register holds all the levels as bytes, but only half of them as floats.
  alignas(32) int8_t values[kStep];

  QBENCH_INLINE void open_codes(const Row& row, const uint8_t* nibbles) {
    const auto twice = [](const void* p) { return _mm256_broadcastsi128_si256(load<__m128i>(p)); };
    QBENCH_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const vint codes = vint(twice(nibbles + 16 * run)) >> (lane_index() & 4) & 0x0F0F0F0F;
      store(values + 32 * run, _mm256_shuffle_epi8(twice(row.codebook->level_bytes), __m256i(codes)));
    }
    keep_in_memory(values);
  }
  QBENCH_INLINE vfloat scaled(int v, vfloat scale) const { return to_float(widen_signed(values + kLanes * v)) * scale; }
#else
  const float* levels;
  const uint8_t* bytes;

  QBENCH_INLINE void open_codes(const Row& row, const uint8_t* nibbles) {
    levels = row.codebook->levels;
    bytes = nibbles;
  }
  QBENCH_INLINE vfloat scaled(int v, vfloat scale) const {
    const int at = kLanes * v;
    const uint8_t* run = bytes + at / 32 * 16;
#if defined(__AVX512F__)
    return look_up(load<vfloat>(levels) * scale, Nibbles::split(run, 16, at % 32).codes);
#else
    const uint32_t four = load<uint32_t>(run + at % 16) >> at / 16 % 2 * 4;
    return vfloat{levels[four & 15], levels[four >> 8 & 15], levels[four >> 16 & 15], levels[four >> 24 & 15]} * scale;
#endif
  }
#endif
};

// scale 2, nibbles 16
struct IQ4_NL : Levels<1> {
  static constexpr int kBytes = 18;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    block = row.data + kBytes * i;
    open_codes(row, block + 2);
  }
  QBENCH_INLINE vfloat get(int v) const { return scaled(v, splat_half(block)); }
};

// scale 2, scales' high bits 2, scales' low nibbles 4, nibbles 128
struct IQ4_XS : Levels<8> {
  static constexpr int kBytes = 136;
  alignas(64) float scales[16];

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    const uint8_t* block = row.data + kBytes * i;
    QBENCH_UNROLL
    for (int at = 0; at < 8; at += kLanes) {
      const vint sub = (lane_index() + at) & 7;
      const vint low = splat(load<int32_t>(block + 4)) >> 4 * sub & 15;
      const vint high = splat(load<int32_t>(block)) >> (12 + 2 * sub) & 48;
      store(scales + at, to_float((low | high) - 32) * splat_half(block));
    }
    keep_in_memory(scales);
    open_codes(row, block + 8);
  }
  QBENCH_INLINE vfloat get(int v) const { return scaled(v, splat(scales[kLanes * v / 32])); }
};

inline constexpr MxTable kGgmlMxTable(MxTable::Dialect::ggml);

// exponent 1, nibbles 16
struct GgmlMxfp4 : Decoder {
  static constexpr int kStep = 32, kBytes = 17;
  const uint8_t* block;
  MxValues values;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    block = row.data + kBytes * i;
    values.table = kGgmlMxTable.bits[block[0]];
  }
  QBENCH_INLINE vfloat get(int v) const {
    const vfloat weights = values.get(widen_unsigned(block + 1 + kLanes * v % 16) >> kLanes * v / 16 * 4);
    // AVX2 takes the sign from the code and not the table, which leaves a -0 that GGML does not have.
    return kLanes == 8 ? weights + 0.0f : weights;
  }
};

// The value of every scale byte of GGML's NVFP4. It ignores the sign bit, and reads E4M3's first NaN as 0.
struct UnsignedE4M3 {
  float values[256] = {};

  constexpr UnsignedE4M3() {
    for (int byte = 0; byte < 256; ++byte) {
      const int exponent = byte >> 3 & 15, steps = exponent ? (8 + byte % 8) << (exponent - 1) : byte % 8;
      values[byte] = byte == 127 ? 0 : steps / 512.0f;
    }
  }
};
inline constexpr UnsignedE4M3 kUnsignedE4M3;

// scales 4, and then for each 16 weights: nibbles 8
struct GgmlNvfp4 : Decoder {
  static constexpr int kStep = 64, kBytes = 36;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v;
    const uint8_t* bytes = block + 4 + at / 16 * 8;
#if defined(__AVX512F__)
    const vint codes = vint(_mm512_cvtepu8_epi32(_mm_set1_epi64x(load<int64_t>(bytes)))) >> (lane_index() >> 3) * 4;
#else
    const vint codes = widen_unsigned(bytes + at % 8) >> at / 8 % 2 * 4;
#endif
    const vfloat elements = MxValues{kGgmlMxTable.bits[127]}.get(codes);
    return (kLanes == 8 ? elements + 0.0f : elements) * kUnsignedE4M3.values[block[at / 16]];  // as in GgmlMxfp4
  }
};

}  // namespace qbench::QBENCH_ISA
