// The scale searches that the GGML types share. Each lane holds one sub-block of N values.
// Every float32 operation, and the order of every sum, decides bytes. The twin is reference/encode_search.py.
#pragma once

#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

constexpr float kNegligible = 1e-15f;
constexpr int kDescentPasses = 5;

// values ~ scale * codes + offset
struct Line {
  vfloat scale, offset;
};

// Trial k stretches a sub-block's range over Top + first + k * step levels.
struct Sweep {
  float first, step;
  int trials;
};

constexpr Sweep kImportanceSweep{-0.9f, 0.05f, 37};

enum class Loss { squared, absolute };

// The weight of each value's error: its column's importance, raised for large values.
template <int N>
QBENCH_INLINE void emphasize(const vfloat* x, const float* importance, vfloat variance, vfloat* weights) {
  for (int i = 0; i < N; ++i) weights[i] = importance[i] * root(variance + x[i] * x[i]);
}

template <int N, Loss Kind>
QBENCH_INLINE vfloat weighted_error(const vfloat* x, const vfloat* weights, const vfloat* codes, Line line) {
  vfloat error{};
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) {
    const vfloat miss = line.scale * codes[i] + line.offset - x[i];
    error += weights[i] * (Kind == Loss::absolute ? magnitude(miss) : miss * miss);
  }
  return error;
}

// The levels 0 to Top, laid out from an origin.
template <int Top>
struct Grid {
  vfloat gain, origin;

  QBENCH_INLINE vfloat code(vfloat value) const { return clamp(nearest(gain * (value - origin)), 0, Top); }
};

// Codes in [0, Top] and an offset of at most 0: each trial rounds on a grid, then solves least squares.
// A lane remembers its best grid, not its best codes, so a trial costs no blend for each value.
template <int N, int Top, Loss Kind = Loss::squared>
Line fit_affine(const vfloat* x, const vfloat* weights, Sweep sweep, vint* codes) {
  const Extent range = extent(x, N);
  const vfloat low = lesser(kZero, range.low), mass = total(weights, N);
  vfloat moment{}, trial[N];
  Grid<Top> best_grid{float(Top) / (range.high - low), low};
  for (int i = 0; i < N; ++i) {
    moment += weights[i] * x[i];
    trial[i] = best_grid.code(x[i]);
  }
  Line best{1.0f / best_grid.gain, low};
  vfloat least = weighted_error<N, Kind>(x, weights, trial, best);

  for (int k = 0; k < sweep.trials; ++k) {
    const Grid<Top> grid{(sweep.first + sweep.step * k + Top) / (range.high - best.offset), best.offset};
    vfloat linear{}, square{}, cross{};
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) {
      trial[i] = grid.code(x[i]);
      const vfloat weighted = weights[i] * trial[i];
      linear += weighted;
      square += weighted * trial[i];
      cross += weighted * x[i];
    }
    const vfloat determinant = mass * square - linear * linear;
    const vfloat offset = (square * moment - linear * cross) / determinant;
    const auto through_zero = offset > 0.0f;
    const Line line{through_zero ? cross / square : (mass * cross - moment * linear) / determinant,
                    through_zero ? kZero : offset};
    const vfloat error = weighted_error<N, Kind>(x, weights, trial, line);
    const auto better = (determinant > 0.0f) & (error < least);
    least = better ? error : least;
    best = {better ? line.scale : best.scale, better ? line.offset : best.offset};
    best_grid = {better ? grid.gain : best_grid.gain, better ? grid.origin : best_grid.origin};
  }

  const auto flat = range.high == low;
  for (int i = 0; i < N; ++i) codes[i] = truncate_to_int(flat ? kZero : best_grid.code(x[i]));
  return {flat ? kZero : best.scale, flat ? low : best.offset};
}

// The two sums whose quotient is the least-squares scale.
struct Projection {
  vfloat cross{}, square{};

  QBENCH_INLINE Projection plus(vfloat value, vfloat weight, vfloat code) const {
    return {cross + weight * value * code, square + weight * code * code};
  }
  QBENCH_INLINE Projection minus(vfloat value, vfloat weight, vfloat code) const {
    return {cross - weight * value * code, square - weight * code * code};
  }
};

template <int Half>
QBENCH_INLINE vfloat signed_code(vfloat v) {
  return clamp(nearest(v), -Half, Half - 1);
}

// Codes in [-Half, Half), stored plus Half, from the best of 19 grids. A negligible sub-block gets all zeros.
template <int N, int Half>
vfloat fit_symmetric(const vfloat* x, const vfloat* weights, vint* codes) {
  const auto project = [&](vfloat gain) {
    Projection sums;
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) sums = sums.plus(x[i], weights[i], signed_code<Half>(gain * x[i]));
    return sums;
  };
  const vfloat peak = signed_peak(x, N);
  vfloat best_gain = float(-Half) / peak;
  const Projection plain = project(best_gain);
  vfloat scale = plain.square != 0.0f ? plain.cross / plain.square : kZero;
  vfloat merit = scale * plain.cross;

  for (int tenths = -9; tenths <= 9; ++tenths) {
    if (tenths == 0) continue;
    const vfloat gain = -(Half + 0.1f * tenths) / peak;
    const Projection sums = project(gain);
    const auto better = (sums.square > 0.0f) & (sums.cross * sums.cross > merit * sums.square);
    best_gain = better ? gain : best_gain;
    scale = better ? sums.cross / sums.square : scale;
    merit = better ? scale * sums.cross : merit;
  }

  const auto blank = magnitude(peak) < kNegligible;
  for (int i = 0; i < N; ++i) {
    codes[i] = blank ? vint{} : truncate_to_int(signed_code<Half>(best_gain * x[i])) + Half;
  }
  return blank ? kZero : scale;
}

// The codes that coordinate descent may choose: `limit` bounds one, and `kept` is what storing it leaves.
template <int Half>
struct SignedCodes {
  static constexpr int kStoredPlus = Half;
  static QBENCH_INLINE vfloat limit(vfloat code) { return clamp(code, -Half, Half - 1); }
  static QBENCH_INLINE vfloat kept(vfloat code) { return code; }
  static QBENCH_INLINE vfloat divisor(Projection, Projection moved) { return moved.square; }
};

// ggml bounds these from above only, so a negative one wraps around in its byte.
template <int Top>
struct ByteCodes {
  static constexpr int kStoredPlus = 0;
  static QBENCH_INLINE vfloat limit(vfloat code) { return at_most(code, Top); }
  static QBENCH_INLINE vfloat kept(vfloat code) { return to_float(truncate_to_int(code) & 0xff); }
  static QBENCH_INLINE vfloat divisor(Projection rest, Projection) { return rest.square; }
};

// Starts from a grid and moves one code at a time while that improves the fit. A negligible peak gives all zeros.
template <int N, class Codes>
vfloat descend(const vfloat* x, const vfloat* weights, vfloat gain, vfloat peak, vint* codes) {
  vfloat current[N];
  Projection sums;
  for (int i = 0; i < N; ++i) {
    const vfloat code = Codes::limit(nearest(gain * x[i]));
    sums = sums.plus(x[i], weights[i], code);
    current[i] = Codes::kept(code);
  }
  // A pass that moves nothing in a lane would move nothing again, so that lane can wait for the others.
  for (int pass = 0; pass < kDescentPasses; ++pass) {
    vint moves{};
    for (int i = 0; i < N; ++i) {
      const Projection rest = sums.minus(x[i], weights[i], current[i]);
      const vfloat code = Codes::limit(nearest(x[i] * rest.square / rest.cross));
      const Projection moved = rest.plus(x[i], weights[i], code);
      const auto better = (rest.cross > 0.0f) & (Codes::divisor(rest, moved) > 0.0f) & (code != current[i]) &
                          (moved.cross * moved.cross * sums.square > sums.cross * sums.cross * moved.square);
      current[i] = better ? Codes::kept(code) : current[i];
      sums = {better ? moved.cross : sums.cross, better ? moved.square : sums.square};
      moves |= better;
    }
    if (!any(moves)) break;
  }
  const auto blank = magnitude(peak) < kNegligible;
  for (int i = 0; i < N; ++i) codes[i] = blank ? vint{} : truncate_to_int(current[i]) + Codes::kStoredPlus;
  return blank ? kZero : in_units(sums.cross, sums.square);
}

// Codes up to Top for a block's sub-block scales: the best of 9 grids, then coordinate descent.
template <int N, int Top>
vfloat fit_unsigned(const vfloat* x, const vfloat* weights, vint* codes) {
  using Codes = ByteCodes<Top>;
  const auto error_of = [&](vfloat gain, auto bound) {
    const vfloat scale = 1.0f / gain;
    vfloat error{};
    for (int i = 0; i < N; ++i) {
      const vfloat miss = x[i] - scale * bound(nearest(gain * x[i]));
      error += weights[i] * miss * miss;
    }
    return error;
  };
  const vfloat peak = positive_peak(x, N);
  vfloat best_gain = float(Top) / peak;
  vfloat least = error_of(best_gain, [](vfloat code) { return Codes::kept(code); });
  for (int tenths = -4; tenths <= 4; ++tenths) {
    if (tenths == 0) continue;
    const vfloat gain = (Top + 0.1f * tenths) / peak;
    const vfloat error = error_of(gain, [](vfloat code) { return Codes::limit(code); });
    best_gain = error < least ? gain : best_gain;
    least = lesser(error, least);
  }
  return descend<N, Codes>(x, weights, best_gain, peak, codes);
}

}  // namespace qbench::QBENCH_ISA::encoding
