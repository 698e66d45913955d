// The GGML types with blocks of 32: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.
#pragma once

#include "block.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

// A scale too small to invert leaves code 0, as x86's conversion does in ggml.
QBENCH_INLINE vfloat finite_or_zero(vfloat v) { return magnitude(v) < 0x1p30f ? v : kZero; }

// fp16 scale | fp16 minimum, if Affine | 4 bytes of fifth bits, if any | 16 bytes of low nibbles
template <int Bits, bool Affine>
struct SmallBlock : Block<32, (Affine ? 4 : 2) + 4 * Bits> {
  static constexpr bool kNeedsRowVariance = true;
  static constexpr int kTop = (1 << Bits) - 1, kHalf = 1 << (Bits - 1), kHeader = Affine ? 4 : 2;

  QBENCH_DEVICE static Line search(const Source& source, vint* codes) {
    vfloat weights[32];
    emphasize<32>(source.x, source.importance, source.row_variance, weights);
    if constexpr (Affine) return fit_affine<32, kTop>(source.x, weights, kImportanceSweep, codes);
    return {fit_symmetric<32, kHalf>(source.x, weights, codes), kZero};
  }

  QBENCH_DEVICE static Line span_range(const vfloat* x, vint* codes) {
    Line line{};
    if constexpr (Affine) {
      const Extent range = extent(x, 32);
      line = {(range.high - range.low) / float(kTop), range.low};
    } else {
      line.scale = signed_peak(x, 32) / float(-kHalf);
    }
    const vfloat gain = reciprocal(line.scale);
    for (int i = 0; i < 32; ++i) {
      const vfloat level = (x[i] - line.offset) * gain + (Affine ? 0.5f : kHalf + 0.5f);
      codes[i] = truncate_to_int(at_most(finite_or_zero(level), kTop));
    }
    return line;
  }

  QBENCH_DEVICE explicit SmallBlock(const Source& source) {
    vint codes[32];
    const Line line = source.importance ? search(source, codes) : span_range(source.x, codes);
    this->put_half(0, line.scale);
    if constexpr (Affine) this->put_half(2, line.offset);
    if constexpr (Bits == 5) this->template put_bits<4, 1, 1>(kHeader, codes);
    this->template put_bits<0, 4, 16>(this->kBytes - 16, codes);
  }
};

// fp16 scale | 32 signed bytes
struct Q8_0 : Block<32, 34> {
  QBENCH_DEVICE explicit Q8_0(const Source& source) {
    const vfloat scale = magnitude(signed_peak(source.x, 32)) / 127.0f, gain = reciprocal(scale);
    put_half(0, scale);
#pragma GCC unroll 32
    for (int i = 0; i < 32; ++i) {
      // Ties go away from zero. Twice the level is exact, so its truncation exceeds twice the whole part by 0 or 1.
      const vfloat level = finite_or_zero(source.x[i] * gain);
      put_byte(2 + i, truncate_to_int(level + level) - truncate_to_int(level));
    }
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
