// Integers of 2 to 8 bits, each row a stream of bits, under scales of any granularity.
#pragma once

#include "matmul/decoder.h"
#include "matmul/routines.h"

namespace qbench::QBENCH_ISA {

struct Affine {
  float zero, scale;
};

// A load broadcasts a zero point from here, where converting it would take the shuffle units.
struct WholeNumbers {
  float values[256] = {};
  constexpr WholeNumbers() {
    for (int i = 0; i < 256; ++i) values[i] = i;
  }
};
inline constexpr WholeNumbers kWhole;

QBENCH_INLINE Affine affine_of_group(const Row& row, uint64_t g, int bits) {
  const int zero = row.integers.symmetric ? 1 << (bits - 1) : code_at(row.zeros, g, bits);
  return {kWhole.values[zero], half_at(row.scales + 2 * g)};
}

// What the weights of a row's group or tile g share.
QBENCH_INLINE Affine affine_of(const Row& row, uint64_t g, int bits) {
  if (row.integers.grouped) return affine_of_group(row, g, bits);
  if (row.integers.symmetric) return {float(1 << (bits - 1)), load<float>(row.shared + 4 * g)};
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

// For a scale that changes only between units. Steps are opened in order. With kOneStep each is a group.
template <int kBits, bool kOneStep>
struct BitStream : Decoder {
  static constexpr int kStep = 32, kBytes = 4 * kBits;
  static constexpr bool kRagged = !kOneStep;
  using Padding = uint8_t[kBytes];

  const uint8_t* bytes;
  uint64_t group = 0, group_end = 0;
  vfloat zero{}, scale{};

  QBENCH_INLINE void open(const Row& row, uint64_t i) {
    bytes = row.data + kBytes * i;
    if constexpr (kOneStep) return take(affine_of_group(row, i, kBits));
    if (i < group_end) return;
    const uint64_t steps = row.integers.cols ? uint64_t(row.integers.cols) / kStep : uint64_t{1} << 62;
    group = group_end ? group + 1 : i ? i / steps : 0;
    group_end = (group + 1) * steps;
    take(affine_of(row, group, kBits));
  }

  QBENCH_INLINE void take(Affine affine) {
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

// For any other group: all of a step's codes, and then each group's scale in turn.
struct OddBitStream : Decoder {
  static constexpr int kStep = 64, kBytes = 16;
  static constexpr bool kRagged = true;
  struct Padding {};
  float values[kStep];

  template <int kBits = 8>
  QBENCH_INLINE void unpack(const uint8_t* bytes, int bits) {
    if constexpr (kBits > 2) {
      if (bits < kBits) return unpack<kBits - 1>(bytes, bits);
    }
    QBENCH_UNROLL
    for (int at = 0; at < kStep; at += kLanes) {
      store(values + at, Unit<kBits>::codes(bytes + at / 32 * 4 * kBits, at % 32 / kLanes));
    }
  }

  __attribute__((noinline)) void open_part(const Row& row, int64_t i, int count, Padding) {
    const int bits = row.integers.bits;
    const int64_t first = i * kStep, width = row.integers.cols;
    const uint8_t* bytes = row.data + first / 8 * bits;
    if (count == kStep) {
      unpack(bytes, bits);
    } else {
      for (int at = 0; at < count; ++at) values[at] = code_at(bytes, at, bits);
    }
    for (int64_t at = 0, g = first / width; at < count; ++g) {
      const Affine affine = affine_of(row, g, bits);
      const int64_t end = min((g + 1) * width - first, count);
      for (; at + kLanes <= end; at += kLanes) {
        store(values + at, (load<vfloat>(values + at) - affine.zero) * affine.scale);
      }
      for (; at < end; ++at) values[at] = (values[at] - affine.zero) * affine.scale;
    }
    for (int at = count; at < kStep; ++at) values[at] = 0;
  }
  QBENCH_INLINE void open(const Row& row, int64_t i) { open_part(row, i, kStep, {}); }
  QBENCH_INLINE vfloat get(int v) const { return load<vfloat>(values + kLanes * v); }
};

}  // namespace qbench::QBENCH_ISA
