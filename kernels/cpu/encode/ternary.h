// TQ1_0 and TQ2_0: each weight is -1, 0 or 1 times its block's peak.
#pragma once

#include "block.h"

namespace qbench::QBENCH_ISA::encoding {

// Returns the scale. The codes are stored plus 1.
QBENCH_INLINE vfloat code_ternary(const vfloat* x, vint* codes) {
  const vfloat scale = magnitude(signed_peak(x, 256));
  // A scale too small to invert leaves zeros, as x86's conversion does in ggml.
  const vfloat gain = scale > 0x1p-128f ? 1.0f / scale : kZero;
  for (int i = 0; i < 256; ++i) {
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

}  // namespace qbench::QBENCH_ISA::encoding
