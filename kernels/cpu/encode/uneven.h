// The four-bit GGML types whose levels are unevenly spaced: IQ4_NL, IQ4_XS and MXFP4.
#pragma once

#include "block.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

// Finds the nearest of 16 rising levels. A tie goes up, and so does NaN.
class Levels {
 public:
  QBENCH_DEVICE explicit Levels(const int8_t* values) : lowest_(values[0]) {
    const auto midpoint = [&](int below) { return 0.5f * (values[below] + values[below + 1]); };
#if defined(__AVX2__)
    for (int depth = 0; depth < 4; ++depth) {
      for (int node = 0; node < 1 << depth; ++node) splits_[depth][node] = midpoint((2 * node + 1) * (8 >> depth) - 1);
    }
    for (int i = 0; i < 8; ++i) {
      even_[i] = values[2 * i];
      odd_[i] = values[2 * i + 1];
    }
#else
    for (int cell = 0, code = 0; cell < kCells; ++cell) {
      while (code < 15 && midpoint(code) <= 0.5f * (cell - kCells / 2)) ++code;
      codes_[cell] = code;
      values_[cell] = values[code];
    }
#endif
  }

  QBENCH_DEVICE float lowest() const { return lowest_; }

#if defined(__AVX2__)
  QBENCH_INLINE vint code(vfloat v) const { return descend(v, pair(v), 3); }
  QBENCH_INLINE vfloat value(vfloat v) const {
    const vint at = pair(v);
    return v < pick(splits_[3], at) ? pick(even_, at) : pick(odd_, at);
  }
#elif defined(QBENCH_ONE_LANE)
  QBENCH_INLINE vint code(vfloat v) const { return codes_[cell(v)[0]]; }
  QBENCH_INLINE vfloat value(vfloat v) const { return values_[cell(v)[0]]; }
#else
  QBENCH_INLINE vint code(vfloat v) const {
    const vint at = cell(v);
    return vint{codes_[at[0]], codes_[at[1]], codes_[at[2]], codes_[at[3]]};
  }
  QBENCH_INLINE vfloat value(vfloat v) const {
    const vint at = cell(v);
    return vfloat{values_[at[0]], values_[at[1]], values_[at[2]], values_[at[3]]};
  }
#endif

 private:
  float lowest_;

#if defined(__AVX2__)
  // A binary search, with each depth's midpoints in one register.
  vfloat splits_[4]{}, even_{}, odd_{};

  static QBENCH_INLINE vfloat pick(vfloat table, vint index) {
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), table);
#else
    return _mm256_permutevar8x32_ps(table, __m256i(index));
#endif
  }
  QBENCH_INLINE vint descend(vfloat v, vint node, int depth) const {
    return v < pick(splits_[depth], node) ? node + node : node + node + 1;
  }
  QBENCH_INLINE vint pair(vfloat v) const { return descend(v, descend(v, descend(v, vint{}, 0), 1), 2); }
#else
  // Every midpoint is a multiple of a half, so all the values between two such multiples have the same level.
  static constexpr int kCells = 512;
  uint8_t codes_[kCells];
  float values_[kCells];

  static QBENCH_INLINE vint cell(vfloat v) {
    const vfloat halves = greater(at_most(v + v, kCells / 2 - 1), splat(float(-kCells / 2)));
    const vint whole = truncate_to_int(halves);
    return whole + (halves < to_float(whole)) + kCells / 2;
  }
#endif
};

// The scale of 32 values from column `at` of a block: the best of 16 that take their peak to near an end of the levels.
QBENCH_DEVICE inline vfloat fit_levels(const Source& source, int at, vfloat variance) {
  const Levels& levels = *source.levels;
  const vfloat* x = source.x + at;
  vfloat weights[32];
  if (source.importance) {
    emphasize<32>(x, source.importance + at, variance, weights);
  } else {
    for (int i = 0; i < 32; ++i) weights[i] = x[i] * x[i];
  }
  const auto project = [&](vfloat gain) {
    Projection sums;
#pragma GCC unroll 4
    for (int i = 0; i < 32; ++i) {
      const vfloat level = levels.value(gain * x[i]), weighted = weights[i] * level;
      sums = {sums.cross + weighted * x[i], sums.square + weighted * level};
    }
    return sums;
  };
  const vfloat peak = signed_peak(x, 32);
  const Projection mirrored = project(1.0f / (-peak / levels.lowest()));
  vfloat scale = in_units(mirrored.cross, mirrored.square), merit = scale * mirrored.cross;
  for (int shift = -7; shift <= 7; ++shift) {
    const Projection sums = project((shift + levels.lowest()) / peak);
    const auto better = (sums.square > 0.0f) & (sums.cross * sums.cross > merit * sums.square);
    scale = better ? sums.cross / sums.square : scale;
    merit = better ? scale * sums.cross : merit;
  }
  return magnitude(peak) < kNegligible ? kZero : scale;
}

QBENCH_DEVICE inline void code_levels(const Source& source, int at, vfloat scale, vint* codes) {
  const vfloat gain = reciprocal(scale);
  for (int i = at; i < at + 32; ++i) codes[i] = source.levels->code(gain * source.x[i]);
}

// fp16 scale | 16 bytes of nibbles
struct IQ4_NL : Block<32, 18> {
  QBENCH_DEVICE explicit IQ4_NL(const Source& source) {
    vint codes[32];
    const vfloat scale = fit_levels(source, 0, add_squares(source.x, 32) * (2.0f / 32));
    put_half(0, scale);
    code_levels(source, 0, scale, codes);
    put_bits<0, 4, 16>(2, codes);
  }
};

// fp16 unit | 2 bytes of the scales' high bits | 4 bytes of their low nibbles, stored plus 32 | 128 bytes of nibbles
struct IQ4_XS : Block<256, 136> {
  QBENCH_DEVICE explicit IQ4_XS(const Source& source) {
    vint codes[256], scales[8];
    vfloat steps[8];
    const vfloat variance = add_squares(source.x, 256) * (2.0f / 256);
    for (int sub = 0; sub < 8; ++sub) steps[sub] = fit_levels(source, 32 * sub, variance);
    // The codes are chosen for the unit as it is before fp16 rounds it.
    const vfloat unit = -signed_peak(steps, 8) / 32.0f, gain = reciprocal(unit);
    put_half(0, unit);
    for (int sub = 0; sub < 8; ++sub) {
      const vfloat scale = signed_code<32>(gain * steps[sub]);
      scales[sub] = truncate_to_int(scale) + 32;
      code_levels(source, 32 * sub, unit * scale, codes);
    }
    put_bits<4, 2, 1>(2, scales);
    put_bits<0, 4, 1>(4, scales);
    put_bits<0, 4, 16>(8, codes);
  }
};

// exponent byte | 16 bytes of E2M1 nibbles
struct MXFP4 : Block<32, 17> {
  static constexpr float kWeightLimit = 0x1p127f;

  QBENCH_DEVICE explicit MXFP4(const Source& source) {
    const vfloat peak = magnitude(signed_peak(source.x, 32));
    vint exponent{};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(peak[lane] > 0 && peak[lane] < kWeightLimit)) continue;
      // ggml rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
      exponent[lane] = int(__builtin_floorf(float(__builtin_log2(peak[lane])))) + 125;
    }
    // A negative exponent wraps around in its byte, to a scale under which every code is 0.
    put_byte(0, exponent);
    const vfloat gain = exponent < 0 ? kZero : from_bits((254 - at_least(exponent, 0)) << 23);
    vint codes[32];
    for (int i = 0; i < 32; ++i) {
      // The odd float at or below a size is on the same side of every tie, and takes a tie itself toward zero.
      const vint size = bits_of(magnitude(source.x[i] * gain));
      const vint code = small_float<2, 1, 7>(from_bits(at_least(size - 1, 0) | 1));
      codes[i] = (source.x[i] < 0.0f) & (code != 0) ? code + 8 : code;
    }
    put_bits<0, 4, 16>(1, codes);
  }
};

// four E4M3 scales | four times 8 bytes of E2M1 codes, the first eight in the low nibbles
struct NVFP4 : Block<64, 36> {
  // Half a step above the largest value, 6 * 448. ggml clips whatever lies beyond without a word.
  static constexpr float kWeightLimit = 7 * 448;

  QBENCH_DEVICE explicit NVFP4(const Source& source) {
    vint codes[64];
    for (int sub = 0; sub < 4; ++sub) {
      const vfloat* x = source.x + 16 * sub;
      const vint byte = scale_byte(magnitude(signed_peak(x, 16)) / 6.0f);
      const vfloat scale = byte < 8 ? to_float(byte) * 0x1p-9f : from_bits((byte << 20) + (120 << 23));
      put_byte(sub, byte);
      for (int i = 0; i < 16; ++i) {
        // The midpoints are exact, and a tie goes toward zero. A comparison gives -1 where it holds.
        const float midpoints[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5.0f};
        vint code{};
        for (const float midpoint : midpoints) code -= magnitude(x[i]) > midpoint * scale;
        code &= byte != 0;
        codes[16 * sub + i] = (x[i] < 0.0f) & (code != 0) ? code + 8 : code;
      }
    }
    put_bits<0, 4, 8>(4, codes);
  }

  // ggml rounds ties up, never rounds a subnormal up to a normal number, and takes 448 for all that round to 256.
  static QBENCH_INLINE vint scale_byte(vfloat scale) {
    const vint normal = ((bits_of(at_most(scale, 448)) + (1 << 19)) >> 20) - (120 << 3);
    const vint subnormal = truncate_to_int(at_most(scale * 512.0f + 0.5f, 7));
    return scale < 0x1p-6f ? subnormal : normal < 120 ? normal : splat(126);
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
