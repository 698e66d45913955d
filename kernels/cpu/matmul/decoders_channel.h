// Rows of any width, and the plainest such layouts: int8, with one scale for each row, f16 and bf16.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

template <int kWeightBytes>
struct AnyWidth : Decoder {
  static constexpr int kStep = 64 / kWeightBytes, kBytes = 64;
  static constexpr bool kRagged = true;
  using Padding = uint8_t[64];

  const uint8_t* bytes;

  QBENCH_INLINE void open(const Row& row, int64_t i) { bytes = row.data + 64 * i; }

  QBENCH_INLINE void open_part(const Row& row, int64_t i, int count, Padding& padding) {
    __builtin_memset(padding, 0, sizeof padding);
    __builtin_memcpy(padding, row.data + 64 * i, count * kWeightBytes);
    bytes = padding;
  }
};

struct F16 : AnyWidth<2> {
  QBENCH_INLINE vfloat get(int v) const { return widen_halves(bytes + 2 * kLanes * v); }
};

struct BF16 : AnyWidth<2> {
  QBENCH_INLINE vfloat get(int v) const { return vfloat(widen_words(bytes + 2 * kLanes * v) << 16); }
};

struct Int8 : AnyWidth<1> {
  QBENCH_INLINE vfloat get(int v) const { return to_float(widen_signed(bytes + kLanes * v)); }

  static QBENCH_INLINE float row_scale(const Row& row) { return load<float>(row.scales); }
  template <class T>
  static QBENCH_INLINE T scale_row(T value, T scale) {
    return value * scale;
  }
};

}  // namespace qbench::QBENCH_ISA
