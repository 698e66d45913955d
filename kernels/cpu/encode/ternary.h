// TQ1_0, TQ2_0 and Q2_0, whose weights are -1, 0 or 1 times their block's peak, and Q1_0, which keeps only signs.
#pragma once

#include "block.h"

namespace qbench::QBENCH_ISA::encoding {

// Returns the scale. The codes are stored plus 1.
template <int N>
QBENCH_INLINE vfloat code_ternary(const vfloat* x, vint (&codes)[N]) {
  const vfloat scale = magnitude(signed_peak(x, N));
  // A scale too small to invert leaves zeros, as x86's conversion does in ggml.
  const vfloat gain = scale > 0x1p-128f ? 1.0f / scale : kZero;
  for (int i = 0; i < N; ++i) {
    // Ties go away from zero. A comparison gives -1 where it holds.
    const vfloat level = x[i] * gain;
    codes[i] = 1 + (level <= -0.5f) - (level >= 0.5f);
  }
  return scale;
}

// runs of 32 and 16 bytes that hold five codes each | a run of 4 bytes that hold four | fp16 scale
struct TQ1_0 : Block<256, 54> {
  QBENCH_DEVICE explicit TQ1_0(const Source& source) {
    vint codes[256];
    put_half(52, code_ternary(source.x, codes));
    put_run(0, 32, 5, codes);
    put_run(32, 16, 5, codes + 160);
    put_run(48, 4, 4, codes + 240);
  }

  // A byte is a base-3 fraction in 256ths, rounded up, so multiplying it by 3 carries out its next digit.
  QBENCH_INLINE void put_run(int at, int run, int digits, const vint* codes) {
    for (int i = 0; i < run; ++i) {
      vint number{};
      for (int k = 0; k < 5; ++k) number = 3 * number + (k < digits ? codes[i + k * run] : vint{});
      put_byte(at + i, (256 * number + 242) / 243);
    }
  }
};

// 64 bytes of two-bit codes | fp16 scale
struct TQ2_0 : Block<256, 66> {
  QBENCH_DEVICE explicit TQ2_0(const Source& source) {
    vint codes[256];
    put_half(64, code_ternary(source.x, codes));
    put_bits<0, 2, 32>(0, codes);
  }
};

// fp16 scale | 16 bytes of two-bit codes. The fourth code, twice the scale, is never the nearest.
struct Q2_0 : Block<64, 18> {
  QBENCH_DEVICE explicit Q2_0(const Source& source) {
    vint codes[64];
    const vfloat scale = code_ternary(source.x, codes);
    // Here a scale too small to invert leaves code 0 in ggml. That scale is stored as 0.
    for (vint& code : codes) code &= (scale == 0.0f) | (scale > 0x1p-128f);
    put_half(0, scale);
    put_bits<0, 2, 1>(2, codes);
  }
};

// fp16 scale, the mean magnitude | 16 bytes of signs, where a set bit is a plus
struct Q1_0 : Block<128, 18> {
  QBENCH_DEVICE explicit Q1_0(const Source& source) {
    vfloat sum{};
    vint codes[128];
    for (int i = 0; i < 128; ++i) {
      sum += magnitude(source.x[i]);
      codes[i] = source.x[i] >= 0.0f;
    }
    put_half(0, sum / 128.0f);
    put_bits<0, 1, 1>(2, codes);
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
