// Integers of 2 to 8 bits, each row a stream of bits, under scales of any granularity.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

struct Affine {
  float zero, scale;
};

// What the weights of a row's group g share.
QBENCH_INLINE Affine affine_of(const Row& row, uint64_t g, int bits) {
  const Integers& form = row.integers;
  const int middle = 1 << (bits - 1);
  if (form.grouped) return {float(form.symmetric ? middle : code_at(row.zeros, g, bits)), half_at(row.scales + 2 * g)};
  if (form.symmetric) return {float(middle), load<float>(row.shared + 4 * g)};
  return {load<float>(row.shared + 8 * g + 4), load<float>(row.shared + 8 * g)};
}

// Vector v of a unit of 32 codes. No load reaches outside the unit's 4 * kBits bytes.
template <int kBits>
struct Unit {
  static constexpr int kMask = (1 << kBits) - 1;
  // How many bytes are loaded for a vector, and from where.
  static constexpr int kLoaded = kLanes * kBits <= 32 ? 4 : kLanes * kBits <= 64 ? 8 : 16;
  static constexpr int start(int v) {
    const int first = v * kLanes * kBits / 8, latest = 4 * kBits - kLoaded;
    return first < latest ? first : latest;
  }

  // Where each code's first bit is among the loaded bytes, and the two bytes that hold it.
  struct Places {
    alignas(64) int32_t bits[32] = {}, bytes[32] = {};
    constexpr Places() {
      for (int i = 0; i < 32; ++i) {
        const int bit = i * kBits - 8 * start(i / kLanes);
        bits[i] = kLoaded == 4 ? bit : bit % 8;
        bytes[i] = bit / 8 | (bit + kBits - 1) / 8 << 8;
      }
    }
  };
  static constexpr Places kPlaces{};

#if defined(__AVX2__)
  // Each code in its lane's lowest bits, under other bits.
  static QBENCH_INLINE vint lowest(const uint8_t* unit, int v) {
    const uint8_t* p = unit + start(v);
    const vint shifts = load<vint>(kPlaces.bits + kLanes * v);
    if constexpr (kLoaded == 4) return splat(load<int32_t>(p)) >> shifts;
#if defined(__AVX512F__)
    const __m512i bytes = kLoaded == 8 ? _mm512_set1_epi64(load<int64_t>(p)) : _mm512_broadcast_i32x4(load<__m128i>(p));
    return vint(_mm512_shuffle_epi8(bytes, load<__m512i>(kPlaces.bytes + kLanes * v))) >> shifts;
#else
    const __m256i bytes = _mm256_set1_epi64x(load<int64_t>(p));
    return vint(_mm256_shuffle_epi8(bytes, load<__m256i>(kPlaces.bytes + kLanes * v))) >> shifts;
#endif
  }
#endif

  static QBENCH_INLINE vfloat codes(const uint8_t* unit, int v) {
    if constexpr (kBits == 8) {
      return to_float(widen_unsigned(unit + kLanes * v));
    } else {
#if defined(__AVX2__)
      return to_float(lowest(unit, v) & kMask);
#else
      // SSE2 cannot shift each lane by its own count, so a code is masked where it lies and scaled down as a float.
      constexpr vint kUp{1, 1 << kBits, 1 << 2 * kBits, 1 << 3 * kBits};
      const int32_t word = load<uint32_t>(unit + start(v)) >> kPlaces.bits[kLanes * v];
      return to_float(splat(word) & kUp * kMask) * (1.0f / to_float(kUp));
#endif
    }
  }
};

// For a scale that changes only between units. Steps are opened in order.
template <int kBits>
struct BitStream : Decoder {
  static constexpr int kStep = 32, kBytes = 4 * kBits;
  static constexpr bool kRagged = true;
  using Padding = uint8_t[kBytes];

  const uint8_t* bytes;
  uint64_t group = 0, group_end = 0;
  vfloat zero{}, scale{};

  QBENCH_INLINE void open(const Row& row, uint64_t i) {
    bytes = row.data + kBytes * i;
    if (i < group_end) return;
    const uint64_t steps = row.integers.cols ? uint64_t(row.integers.cols) / kStep : uint64_t{1} << 62;
    group = group_end ? group + 1 : i ? i / steps : 0;
    group_end = (group + 1) * steps;
    const Affine affine = affine_of(row, group, kBits);
    zero = splat(affine.zero);
    scale = splat(affine.scale);
  }

  QBENCH_INLINE void open_part(const Row& row, int64_t i, int count, Padding& padding) {
    open(row, i);
    __builtin_memset(padding, 0, sizeof padding);
    __builtin_memcpy(padding, bytes, (count * kBits + 7) / 8);
    bytes = padding;
  }

  QBENCH_INLINE vfloat get(int v) const {
#if defined(__AVX512F__)
    if constexpr (kBits <= 4) {
      return look_up((to_float(lane_index() & Unit<kBits>::kMask) - zero) * scale, Unit<kBits>::lowest(bytes, v));
    }
#endif
    return (Unit<kBits>::codes(bytes, v) - zero) * scale;
  }
};

// For any other group, a code at a time.
struct OddBitStream : Decoder {
  static constexpr int kStep = 64, kBytes = 16;
  static constexpr bool kRagged = true;
  struct Padding {};
  float values[kStep];

  __attribute__((noinline)) void open_part(const Row& row, int64_t i, int count, Padding) {
    const int bits = row.integers.bits;
    const int64_t first = i * kStep, width = row.integers.cols;
    for (int64_t at = 0, g = first / width; at < count; ++g) {
      const Affine affine = affine_of(row, g, bits);
      for (; at < (g + 1) * width - first && at < count; ++at) {
        values[at] = (code_at(row.data, first + at, bits) - affine.zero) * affine.scale;
      }
    }
    for (int at = count; at < kStep; ++at) values[at] = 0;
  }
  QBENCH_INLINE void open(const Row& row, int64_t i) { open_part(row, i, kStep, {}); }
  QBENCH_INLINE vfloat get(int v) const { return load<vfloat>(values + kLanes * v); }
};

}  // namespace qbench::QBENCH_ISA
