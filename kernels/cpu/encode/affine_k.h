// The k-quants whose sub-blocks have a minimum: Q2_K, Q4_K and Q5_K.
// value = unit * scale * code - depth_unit * depth, with a small integer scale and depth for each sub-block.
#pragma once

#include "block.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

// Spreads values over [0, Top] in proportion to the greatest.
template <int N, int Top>
QBENCH_INLINE vfloat scale_to_peak(const vfloat* x, vint* codes) {
  const vfloat peak = positive_peak(x, N), gain = float(Top) / peak;
  for (int i = 0; i < N; ++i) codes[i] = peak > 0.0f ? nearest_integer(gain * x[i]) & 0xff : vint{};
  return peak / float(Top);
}

// Fits each sub-block, then the sub-blocks' scales and depths.
template <int Bits>
struct TwoLevelFit {
  static constexpr int kSize = Bits == 2 ? 16 : 32, kCount = 256 / kSize;
  static constexpr int kTop = (1 << Bits) - 1, kScaleTop = Bits == 2 ? 15 : 63;

  vint codes[256], scales[kCount], depths[kCount];
  vfloat unit, depth_unit;

  QBENCH_DEVICE explicit TwoLevelFit(const Source& source) {
    vfloat weights[kTogether * kSize], steps[kCount], drops[kCount], masses[kCount], variance{};
    Line lines[kCount];
    if (source.importance) variance = (Bits == 2 ? 1.0f : 2.0f) * add_squares(source.x, 256) / 256.0f;
    for (int sub = 0; sub < kCount; sub += kTogether) {
      const int at = sub * kSize;
      if (source.importance) {
        emphasize<kTogether * kSize>(source.x + at, source.importance + at, variance, weights);
        for (int k = 0; k < kTogether; ++k) masses[sub + k] = total(weights + k * kSize, kSize);
        fit_affine<kSize, kTop, Loss::squared, kTogether>(source.x + at, weights, kImportanceSweep, codes + at,
                                                          lines + sub);
      } else {
        fit_by_magnitude(source.x + at, codes + at, lines + sub);
      }
    }
    for (int sub = 0; sub < kCount; ++sub) {
      steps[sub] = lines[sub].scale;
      drops[sub] = -lines[sub].offset;
    }
    const auto fit = [&](const vfloat* values, vint* out) {
      return source.importance ? fit_unsigned<kCount, kScaleTop>(values, masses, out)
                               : scale_to_peak<kCount, kScaleTop>(values, out);
    };
    unit = fit(steps, scales);
    depth_unit = fit(drops, depths);
  }

  QBENCH_DEVICE static void fit_by_magnitude(const vfloat* x, vint* out, Line* lines) {
    constexpr Sweep kSweep = Bits == 4 ? Sweep{-1.0f, 0.1f, 21} : Sweep{-0.5f, 0.1f, 16};
    vfloat weights[kTogether * kSize];
    for (int at = 0; at < kTogether * kSize; at += kSize) {
      const vfloat base = Bits == 2 ? kZero : root(add_squares(x + at, kSize) / float(kSize));
      for (int i = at; i < at + kSize; ++i) weights[i] = base + magnitude(x[i]);
    }
    fit_affine<kSize, kTop, Bits == 2 ? Loss::absolute : Loss::squared, kTogether>(x, weights, kSweep, out, lines);
  }

  // Call this once the units are as stored. A scale that outgrew its bits spills into its neighbour's, so the
  // scale and the depth are also those that a reader will find.
  QBENCH_INLINE void settle(const vfloat* x, int sub, vint scale, vint depth) {
    const int at = sub * kSize;
    recode<kSize, 0, kTop>(x + at, unit * to_float(scale), depth_unit * to_float(depth), codes + at);
  }
};

// 16 bytes of scale and depth nibbles | 64 bytes of codes | fp16 unit | fp16 depth unit
struct Q2_K : Block<256, 84> {
  QBENCH_DEVICE explicit Q2_K(const Source& source) {
    TwoLevelFit<2> fit(source);
    fit.unit = put_half(80, fit.unit);
    fit.depth_unit = put_half(82, fit.depth_unit);
    for (int sub = 0; sub < 16; ++sub) {
      const vint pair = fit.scales[sub] | fit.depths[sub] << 4;
      put_byte(sub, pair);
      fit.settle(source.x, sub, pair & 15, (pair >> 4) & 15);
    }
    put_bits<0, 2, 32>(16, fit.codes);
  }
};

// fp16 unit | fp16 depth unit | 12 bytes of 6-bit scales and depths | 32 bytes of fifth bits, if any | 128 of nibbles
template <int Bits>
struct SixBitScaledK : Block<256, 16 + 32 * Bits> {
  QBENCH_DEVICE explicit SixBitScaledK(const Source& source) {
    TwoLevelFit<Bits> fit(source);
    fit.unit = this->put_half(0, fit.unit);
    fit.depth_unit = this->put_half(2, fit.depth_unit);
    // ggml's Q4_K leaves this bound out when it has an importance.
    const int bound = Bits == 4 && source.importance ? 255 : 63;
    for (int sub = 0; sub < 4; ++sub) {
      // A head byte holds sub-block `sub`'s six bits, under the top two of sub-block `sub + 4`.
      vint heads[2], tails[2];
      for (int k = 0; k < 2; ++k) {
        const vint* sixes = k == 0 ? fit.scales : fit.depths;
        const vint late = at_most(sixes[sub + 4], bound);
        heads[k] = (at_most(sixes[sub], bound) | late >> 4 << 6) & 0xff;
        tails[k] = late & 15;
        this->put_byte(4 + 4 * k + sub, heads[k]);
      }
      this->put_byte(12 + sub, tails[0] | tails[1] << 4);
      fit.settle(source.x, sub, heads[0] & 63, heads[1] & 63);
      fit.settle(source.x, sub + 4, tails[0] | heads[0] >> 6 << 4, tails[1] | heads[1] >> 6 << 4);
    }
    if constexpr (Bits == 5) this->template put_bits<4, 1, 32>(16, fit.codes);
    this->template put_bits<0, 4, 32>(this->kBytes - 128, fit.codes);
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
