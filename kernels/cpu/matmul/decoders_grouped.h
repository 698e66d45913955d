// int4, mxfp4 and mx4: neighbouring weights share a byte, and a group of them shares a scale.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

// A `Group` gives meaning to codes. `open(row, g)` reads group g's scale, `get` and `scalar` apply it, and
// kGapBytes lie between one group's codes and the next's.

struct Int4Group {
  static constexpr int kGapBytes = 0;
  vfloat zero, scale;

  QBENCH_INLINE void open(const Row& row, uint64_t g) {
    static constexpr float zeros[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    zero = splat(zeros[row.zeros[g / 2] >> (g % 2 * 4) & 15]);
    scale = splat_half(row.scales + 2 * g);
  }
  QBENCH_INLINE vfloat get(vint bits) const { return Nibbles::lowest(bits).centred(zero, scale); }
  QBENCH_INLINE float scalar(int code) const { return (code - zero[0]) * scale[0]; }
};

// The float32 bits of every four-bit float under every E8M0 scale. Looking them up needs no multiply, which on the
// subnormal scale of an all-zero block would be slow.
struct MxTable {
  alignas(64) uint32_t bits[256][16] = {};

  // The first two are E2M1. GGML has neither a NaN scale nor -0.
  enum class Dialect { ocp, ggml, e3m0 };

  static constexpr uint32_t magnitude(int scale, int code, Dialect dialect) {
    if (scale == 255 && dialect != Dialect::ggml) return 0x7FC00000;
    if (code == 0) return 0;
    const bool powers = dialect == Dialect::e3m0;
    const int exponent = scale + (powers ? code - 3 : code / 2 - 1);
    const uint32_t fraction = !powers && code > 1 && code % 2 ? 0x400000 : 0;
    if (exponent >= 255) return 0x7F800000;
    return exponent > 0 ? exponent << 23 | fraction : (0x800000 | fraction) >> (1 - exponent);
  }

  // AVX2 looks up only eight entries, and then brings in the sign by XOR with the whole code: see `MxValues::get`.
  static constexpr uint32_t mask(int code) { return kLanes == 8 ? uint32_t(code) << 28 : 0; }

  constexpr explicit MxTable(Dialect dialect) {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) {
        const uint32_t sign = code > 8 || (code == 8 && dialect != Dialect::ggml);
        bits[scale][code] = (magnitude(scale, code % 8, dialect) | sign << 31) ^ mask(code);
      }
    }
  }
};
inline constexpr MxTable kMxTables[] = {MxTable(MxTable::Dialect::ocp), MxTable(MxTable::Dialect::e3m0)};

// One scale's row of an `MxTable`.
struct MxValues {
  const uint32_t* table;

  QBENCH_INLINE vfloat get(vint bits) const {
#if defined(__AVX512F__)
    return look_up(load<vfloat>(table), bits);
#elif defined(__AVX2__)
    return vfloat(vuint(_mm256_permutevar8x32_epi32(load<__m256i>(table), __m256i(bits))) ^ vuint(bits) << 28);
#else
    return vfloat{scalar(bits[0] & 15), scalar(bits[1] & 15), scalar(bits[2] & 15), scalar(bits[3] & 15)};
#endif
  }
  QBENCH_INLINE float scalar(int code) const { return bit_cast<float>(table[code] ^ MxTable::mask(code)); }
};

// mx4 keeps each exponent after its group's codes; mxfp4 has a plane of them.
template <bool kInline>
struct MxGroup : MxValues {
  static constexpr int kGapBytes = kInline;

  QBENCH_INLINE void open(const Row& row, uint64_t g) {
    const uint8_t exponent = kInline ? row.data[g * (row.block / 2 + 1) + row.block / 2] : row.scales[g];
    table = kMxTables[kInline && row.e3m0].bits[exponent];
  }
};

// For four-bit codes in the order of their weights. `codes_at` leaves each in its lane's lowest bits.
struct PairedNibbles : Decoder {
#if defined(__AVX512F__)
  // Eight bytes in every pair of lanes: even lanes take the first eight weights, and odd lanes the rest.
  static QBENCH_INLINE vint codes_at(const uint8_t* p) {
    return vint(_mm512_set1_epi64(load<int64_t>(p))) >> (lane_index() >> 1 << 2);
  }
  static QBENCH_INLINE vfloat to_lane_order(vfloat v) { return look_up(v, lane_index() >> 1 | lane_index() << 3); }
  static QBENCH_INLINE vfloat from_lane_order(vfloat v) { return look_up(v, lane_index() << 1 | lane_index() >> 3); }
#elif defined(__AVX2__)
  static QBENCH_INLINE vint codes_at(const uint8_t* p) { return splat(load<int32_t>(p)) >> (lane_index() << 2); }
#else
  static QBENCH_INLINE vint codes_at(const uint8_t* p) { return vint{p[0], p[0] >> 4, p[1], p[1] >> 4}; }
#endif
};

// For groups that are a multiple of the step. With kOneStep they equal it, which saves a division.
template <class Group, int kWeights, bool kOneStep>
struct Grouped : PairedNibbles {
  static constexpr int kStep = kWeights, kBytes = kStep / 2 + kOneStep * Group::kGapBytes;
  static constexpr bool kPadded = Group::kGapBytes > 0;  // mx4
  const uint8_t* bytes;
  Group group;

  QBENCH_INLINE void open(Row row, int64_t i) {
    if (kOneStep) row.block = kStep;
    const uint64_t g = kOneStep ? i : uint64_t(i) / uint64_t(row.block / kStep);
    bytes = row.data + i * (kStep / 2) + g * Group::kGapBytes;
    group.open(row, g);
  }

  QBENCH_INLINE vfloat get(int v) const { return group.get(codes_at(bytes + kLanes / 2 * v)); }
};

// For any other even group, a byte at a time.
template <class Group>
struct OddlyGrouped : Decoder {
  static constexpr int kStep = 64, kBytes = 32;
  static constexpr bool kRagged = true;
  struct Padding {};
  float values[kStep];

  __attribute__((noinline)) void open_part(const Row& row, int64_t i, int count, Padding) {
    for (int at = 0; at < count;) {
      const int64_t g = (i * kStep + at) / row.block, end = (g + 1) * row.block - i * kStep;
      const uint8_t* bytes = row.data + i * (kStep / 2) + g * Group::kGapBytes;
      Group group;
      group.open(row, g);
      for (; at < end && at < count; at += 2) {
        values[at] = group.scalar(bytes[at / 2] & 15);
        values[at + 1] = group.scalar(bytes[at / 2] >> 4);
      }
    }
    for (int at = count; at < kStep; ++at) values[at] = 0;
  }
  QBENCH_INLINE void open(const Row& row, int64_t i) { open_part(row, i, kStep, {}); }
  QBENCH_INLINE vfloat get(int v) const { return load<vfloat>(values + kLanes * v); }
};

}  // namespace qbench::QBENCH_ISA
