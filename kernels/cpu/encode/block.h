// One GGML block for each lane, built field by field in the order of its bytes.
#pragma once

#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

class Levels;

// What a block type encodes from.
struct Source {
  const vfloat* x;
  const float* importance;  // for the block's columns, or null
  vfloat row_variance;      // only for the types that ask for it
  const Levels* levels = nullptr;  // only for the IQ4 types
};

template <int Weights, int Bytes>
struct Block {
  static constexpr int kWeights = Weights, kBytes = Bytes;
  static constexpr bool kNeedsRowVariance = false;
  // No fp16 scale reaches this. Far beyond it the searches overflow, and ggml stores zeros without a word.
  static constexpr float kWeightLimit = 0x1p30f;

  vint words[(Bytes + 3) / 4]{};  // little-endian
  vint overflow{};

  QBENCH_INLINE void put_byte(int at, vint value) { words[at / 4] |= (value & 0xff) << (at % 4 * 8); }

  // Returns the value as stored.
  QBENCH_INLINE vfloat put_half(int at, vfloat value) {
    const vint half = to_half(value);
    overflow |= is_half_infinite(half);
    words[at / 4] |= half << (at % 4 * 8);
    return from_half(half);
  }

  // Packs Bits bits of each code, from bit Shift up. Codes that share a byte lie Stride apart.
  template <int Shift, int Bits, int Stride, int Count>
  QBENCH_INLINE void put_bits(int at, const vint (&codes)[Count]) {
    constexpr int kPerByte = 8 / Bits;
#pragma GCC unroll 4
    for (int i = 0; i < Count / kPerByte; ++i) {
      const vint* first = codes + i / Stride * Stride * kPerByte + i % Stride;
      vint byte{};
      for (int k = 0; k < kPerByte; ++k) byte |= ((first[k * Stride] >> Shift) & ((1 << Bits) - 1)) << (k * Bits);
      put_byte(at + i, byte);
    }
  }
};

// Codes for a sub-block's scale as stored, counted from Low. Where that step is 0, the search's codes stay.
template <int N, int Low, int High>
QBENCH_INLINE void recode(const vfloat* x, vfloat step, vfloat depth, vint* codes) {
  for (int i = 0; i < N; ++i) {
    const vint code = truncate_to_int(clamp(nearest((x[i] + depth) / step), Low, High)) - Low;
    codes[i] = step != 0.0f ? code : codes[i];
  }
}

}  // namespace qbench::QBENCH_ISA::encoding
