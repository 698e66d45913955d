// The k-quants with signed codes: Q3_K and Q6_K.
// value = unit * scale * code, with a small integer scale for each sub-block of 16.
#pragma once

#include "block.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

// 32 bytes of third bits | 64 bytes of low bits | 12 bytes of 6-bit scales, stored plus 32 | fp16 unit
struct Q3_K : Block<256, 110> {
  QBENCH_DEVICE explicit Q3_K(const Source& source) {
    vint codes[256], scales[16];
    const vfloat unit = put_half(108, source.importance ? fit_by_importance(source, codes, scales)
                                                        : fit_by_magnitude(source.x, codes, scales));
    for (int at = 0; at < 256; at += 16) {
      recode<16, -4, 3>(source.x + at, unit * to_float(scales[at / 16] - 32), kZero, codes + at);
    }
    put_bits<2, 1, 32>(0, codes);
    put_bits<0, 2, 32>(32, codes);
    put_bits<0, 4, 8>(96, scales);
    put_bits<4, 2, 4>(104, scales);
  }

  QBENCH_DEVICE static vfloat fit_by_importance(const Source& source, vint* codes, vint* scales) {
    const vfloat variance = 2.0f * add_squares(source.x, 256) / 256.0f;
    vfloat weights[16], steps[16], masses[16];
    for (int at = 0; at < 256; at += 16) {
      emphasize<16>(source.x + at, source.importance + at, variance, weights);
      masses[at / 16] = total(weights, 16);
      steps[at / 16] = fit_symmetric<16, 4>(source.x + at, weights, codes + at);
    }
    return fit_symmetric<16, 32>(steps, masses, scales);
  }

  QBENCH_DEVICE static vfloat fit_by_magnitude(const vfloat* x, vint* codes, vint* scales) {
    vfloat weights[16 * kTogether], peaks[kTogether], gains[kTogether], steps[16];
    for (int at = 0; at < 256; at += 16 * kTogether) {
      for (int i = 0; i < 16 * kTogether; ++i) weights[i] = x[at + i] * x[at + i];
      for (int sub = 0; sub < kTogether; ++sub) {
        peaks[sub] = signed_peak(x + at + 16 * sub, 16);
        gains[sub] = -4.0f / peaks[sub];
      }
      descend<16, SignedCodes<4>, kTogether>(x + at, weights, gains, peaks, codes + at, steps + at / 16);
    }
    const vfloat peak = signed_peak(steps, 16), gain = -32.0f / peak;
    for (int sub = 0; sub < 16; ++sub) {
      const vint scale = at_most(at_least(signed_byte(nearest_integer(gain * steps[sub])), -32), 31);
      scales[sub] = peak != 0.0f ? scale + 32 : vint{};
    }
    return peak != 0.0f ? 1.0f / gain : kZero;
  }
};

// 128 bytes of low nibbles | 64 bytes of high bits | 16 signed scales | fp16 unit
struct Q6_K : Block<256, 210> {
  QBENCH_DEVICE explicit Q6_K(const Source& source) {
    const vfloat* x = source.x;
    vint codes[256];
    vfloat weights[16], steps[16];
    for (int at = 0; at < 256; at += 16) {
      for (int i = 0; i < 16; ++i) {
        weights[i] = source.importance ? splat(source.importance[at + i]) : x[at + i] * x[at + i];
      }
      steps[at / 16] = fit_symmetric<16, 32>(x + at, weights, codes + at);
    }
    const vfloat peak = signed_peak(steps, 16), gain = -128.0f / peak;
    const vfloat unit = put_half(208, 1.0f / gain);
    for (int sub = 0; sub < 16; ++sub) {
      const vint scale = signed_byte(at_most(nearest_integer(gain * steps[sub]), 127));
      put_byte(192 + sub, scale);
      recode<16, -32, 31>(x + 16 * sub, unit * to_float(scale), kZero, codes + 16 * sub);
    }
    put_bits<0, 4, 64>(0, codes);
    put_bits<4, 2, 32>(128, codes);
    for (vint& word : words) word = magnitude(peak) < kNegligible ? vint{} : word;
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
