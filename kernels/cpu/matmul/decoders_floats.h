// The layouts of eight-bit and six-bit floats, and nvfp4.
#pragma once

#include "matmul/decoders_channel.h"
#include "matmul/decoders_grouped.h"

namespace qbench::QBENCH_ISA {

// Two vectors' bytes, each in a word.
QBENCH_INLINE vword sign_extend(const uint8_t* p) {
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

// An eight-bit float becomes a float16, which is its value / kFactor.
struct E4M3 {
  static constexpr float kFactor = 256;

  static QBENCH_INLINE vword halves(vword codes) {
    const vword shifted = codes << 7;
    // Bit 14 is a spare copy of the sign. Only the NaN code carries into it, so this leaves it set for NaN alone.
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
};

struct E5M2 {
  static constexpr float kFactor = 1;

  static QBENCH_INLINE vword halves(vword codes) { return codes << 8; }
};

// Vector v of the codes at `bytes`, short of Element::kFactor.
template <class Element>
QBENCH_INLINE vfloat widen_fp8(const uint8_t* bytes, int v) {
  const vword halves = Element::halves(sign_extend(bytes + kLanes * (v & ~1)));
  return widen_halves(reinterpret_cast<const uint8_t*>(&halves) + 2 * kLanes * (v & 1));
}

// One scale for a row, which may be its matrix's.
template <class Element>
struct Fp8 : AnyWidth<1> {
  QBENCH_INLINE vfloat get(int v) const { return widen_fp8<Element>(bytes, v); }

  static QBENCH_INLINE float row_scale(const Row& row) { return load<float>(row.shared); }
  template <class T>
  static QBENCH_INLINE T scale_row(T value, T scale) {
    return value * Element::kFactor * scale;
  }
};

// GGML's F8_E4M3, which has no scale.
struct UnscaledFp8 : Fp8<E4M3> {
  static QBENCH_INLINE float row_scale(const Row&) { return 1; }
};

template <class Element>
struct Fp8Block : AnyWidth<1> {
  vfloat scale;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    AnyWidth::open(row, i);
    open_scale(row, i);
  }
  QBENCH_INLINE void open_part(const Row& row, int64_t i, int count, Padding& padding) {
    AnyWidth::open_part(row, i, count, padding);
    open_scale(row, i);
  }
  QBENCH_INLINE void open_scale(const Row& row, uint64_t i) {
    scale = splat(load<float>(row.shared + 4 * (i / (kTile / kStep))));
  }
  QBENCH_INLINE vfloat get(int v) const { return widen_fp8<Element>(bytes, v) * Element::kFactor * scale; }
};

// The float32 bits of every E8M0 byte, and of every E4M3 one.
struct ScaleTables {
  uint32_t e8m0[256] = {}, e4m3[256] = {};

  constexpr ScaleTables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      e8m0[byte] = byte == 255 ? 0x7FC00000 : byte ? byte << 23 : 0x400000;
      uint32_t size = byte & 127, exponent = 127 - 7;
      // A subnormal moves up until its leading bit is the implied one.
      for (; size && size < 8; size <<= 1) --exponent;
      e4m3[byte] = byte >> 7 << 31 | (size == 127 ? 0x7FC00000 : size ? (exponent << 23) + (size << 20) : 0);
    }
  }
};
inline constexpr ScaleTables kScaleTables;

QBENCH_INLINE vfloat splat_e8m0(uint8_t byte) { return splat(load<float>(kScaleTables.e8m0 + byte)); }

template <class Element>
struct Mxfp8 : Decoder {
  static constexpr int kStep = 32, kBytes = 32;
  const uint8_t* bytes;
  vfloat scale;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    bytes = row.data + 32 * i;
    scale = splat_e8m0(row.scales[i]);
  }
  QBENCH_INLINE vfloat get(int v) const { return widen_fp8<Element>(bytes, v) * Element::kFactor * scale; }
};

// Five bits of exponent and mantissa: the low four from the data plane, and the fifth, with the sign, from `high`.
template <int kMantissa>
struct Mxfp6 : PairedNibbles {
  static constexpr int kStep = 32, kBytes = 16, kBias = (1 << (4 - kMantissa)) - 1;
  const uint8_t *bytes, *high;
  vfloat scale;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    bytes = row.data + 16 * i;
    high = row.high + 8 * i;
    scale = splat_e8m0(row.scales[i]);
  }

  // A subnormal code, read as if it were normal, is the mean of its value and the least normal one.
  static QBENCH_INLINE vfloat sizes(vint codes) {
    const vfloat normal = vfloat((codes << (23 - kMantissa)) + ((127 - kBias) << 23));
    const vfloat subnormal = normal + normal - 2.0f / (1 << kBias);
    return subnormal < normal ? subnormal : normal;
  }

  QBENCH_INLINE vfloat get(int v) const {
    const vint low = codes_at(bytes + kLanes / 2 * v);
#if defined(__AVX512F__)
    // Each lane's pair of bits turns to places 4 and 5. Lanes are in the order of `codes_at`.
    const vint weight = lane_index() >> 1 | (lane_index() & 1) << 3;
    const vint top = vint(_mm512_rolv_epi32(_mm512_set1_epi32(load<int32_t>(high + 4 * v)), __m512i(4 - 2 * weight)));
    const __m512i codes = _mm512_ternarylogic_epi32(__m512i(splat(15)), __m512i(low), __m512i(top), 0xCA);
    const vfloat size = _mm512_permutex2var_ps(sizes(lane_index()), codes, sizes(lane_index() + 16));
#else
    const int32_t pairs = kLanes == 8 ? load<uint16_t>(high + 2 * v) : high[v];
    const vint top = splat(pairs << 4) >> (2 * lane_index());
    const vfloat size = sizes((low & 15) | (top & 16));
#endif
    return vfloat(vuint(size) | (vuint(top) << 26 & 0x80000000u)) * scale;
  }
};

struct Nvfp4Group {
  static constexpr int kGapBytes = 0;
  vfloat scale;

  QBENCH_INLINE void open(const Row& row, uint64_t g) {
    scale = splat(load<float>(kScaleTables.e4m3 + row.scales[g])) * splat(load<float>(row.shared));
  }
  QBENCH_INLINE vfloat get(vint bits) const { return MxValues{kMxTables[0].bits[127]}.get(bits) * scale; }
};

}  // namespace qbench::QBENCH_ISA
