// The scale searches that the GGML types share. Each lane holds one sub-block of N values.
// Every float32 operation, and the order of every sum, decides bytes. The twin is reference/encode_search.py.
#pragma once

#include "lanes.h"
#include "quick_code.h"

namespace qbench::QBENCH_ISA::encoding {

constexpr float kNegligible = 1e-15f;
constexpr int kDescentPasses = 5;
// Sub-blocks that take turns, to hide each step's latency. A GPU has other threads for that, and needs the registers.
constexpr int kTogether = kLanes == 1 ? 1 : 4;

// values ~ scale * codes + offset
struct Line {
  vfloat scale, offset;
};

// Trial k stretches a sub-block's range over Top + first + k * step levels.
struct Sweep {
  float first, step;
  int trials;
};

QBENCH_DEVICE constexpr Sweep kImportanceSweep{-0.9f, 0.05f, 37};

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

  QBENCH_INLINE vfloat level(vfloat value) const { return gain * (value - origin); }
  QBENCH_INLINE vfloat code(vfloat value) const { return clamp(nearest(level(value)), 0, Top); }
};

// Codes in [0, Top] and an offset of at most 0: each trial rounds on a grid, then solves least squares.
// A lane remembers its best grid, not its best codes, so a trial costs no blend for each value.
template <int N, int Top, Loss Kind>
class AffineSearch {
 public:
  QBENCH_INLINE void start(const vfloat* x, const vfloat* weights) {
    x_ = x;
    weights_ = weights;
    const Extent range = extent(x, N);
    range_ = {lesser(kZero, range.low), range.high};
    mass_ = total(weights, N);
    best_grid_ = {float(Top) / (range_.high - range_.low), range_.low};
    moment_ = kZero;
    for (int i = 0; i < N; ++i) {
      moment_ += weights[i] * x[i];
      trial_[i] = best_grid_.code(x[i]);
    }
    best_ = {1.0f / best_grid_.gain, range_.low};
    least_ = weighted_error<N, Kind>(x, weights, trial_, best_);
  }

  QBENCH_INLINE void aim(float levels) { grid_ = {levels / (range_.high - best_.offset), best_.offset}; }

  QBENCH_INLINE void round() {
    const Grid<Top> grid = grid_;
    // Every level lies between this one and the highest value's, which is about Top.
    if (__builtin_expect(is_tame(grid.level(range_.low)), true)) {
      round([grid](vfloat value) { return quick_code<0, Top>(grid.level(value)); });
    } else {
      round([grid](vfloat value) { return grid.code(value); });
    }
  }

  QBENCH_INLINE void solve() {
    determinant_ = mass_ * square_ - linear_ * linear_;
    const vfloat offset = (square_ * moment_ - linear_ * cross_) / determinant_;
    const auto through_zero = offset > 0.0f;
    line_ = {through_zero ? cross_ / square_ : (mass_ * cross_ - moment_ * linear_) / determinant_,
             through_zero ? kZero : offset};
  }

  QBENCH_INLINE void judge() {
    const vfloat error = weighted_error<N, Kind>(x_, weights_, trial_, line_);
    const auto better = (determinant_ > 0.0f) & (error < least_);
    least_ = better ? error : least_;
    best_ = {better ? line_.scale : best_.scale, better ? line_.offset : best_.offset};
    best_grid_ = {better ? grid_.gain : best_grid_.gain, better ? grid_.origin : best_grid_.origin};
  }

  QBENCH_INLINE Line finish(vint* codes) const {
    const auto flat = range_.high == range_.low;
    for (int i = 0; i < N; ++i) codes[i] = truncate_to_int(flat ? kZero : best_grid_.code(x_[i]));
    return {flat ? kZero : best_.scale, flat ? range_.low : best_.offset};
  }

 private:
  template <class Code>
  QBENCH_INLINE void round(Code code_of) {
    vfloat linear{}, square{}, cross{};
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      const vfloat value = x_[i], code = code_of(value), weighted = weights_[i] * code;
      trial_[i] = code;
      linear += weighted;
      square += weighted * code;
      cross += weighted * value;
    }
    linear_ = linear;
    square_ = square;
    cross_ = cross;
  }

  const vfloat *x_, *weights_;
  Extent range_;
  vfloat mass_, moment_, least_;
  vfloat trial_[N], linear_, square_, cross_, determinant_;
  Grid<Top> grid_, best_grid_;
  Line line_, best_;
};

// Fits Count sub-blocks that lie end to end. Each step of a search waits for the one before, so they take turns.
template <int N, int Top, Loss Kind, int Count>
QBENCH_DEVICE void fit_affine(const vfloat* x, const vfloat* weights, Sweep sweep, vint* codes, Line* lines) {
  AffineSearch<N, Top, Kind> searches[Count];
  for (int sub = 0; sub < Count; ++sub) searches[sub].start(x + sub * N, weights + sub * N);
  for (int k = 0; k < sweep.trials; ++k) {
    for (auto& search : searches) search.aim(sweep.first + sweep.step * k + Top);
    for (auto& search : searches) search.round();
    for (auto& search : searches) search.solve();
    for (auto& search : searches) search.judge();
  }
  for (int sub = 0; sub < Count; ++sub) lines[sub] = searches[sub].finish(codes + sub * N);
}

template <int N, int Top>
QBENCH_DEVICE Line fit_affine(const vfloat* x, const vfloat* weights, Sweep sweep, vint* codes) {
  Line line;
  fit_affine<N, Top, Loss::squared, 1>(x, weights, sweep, codes, &line);
  return line;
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
QBENCH_DEVICE vfloat fit_symmetric(const vfloat* x, const vfloat* weights, vint* codes) {
  // Only a negligible sub-block has levels that are not tame.
  const auto project = [&](vfloat gain) {
    Projection sums;
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) sums = sums.plus(x[i], weights[i], quick_code<-Half, Half - 1>(gain * x[i]));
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
    codes[i] = blank ? vint{} : truncate_to_int(quick_code<-Half, Half - 1>(best_gain * x[i])) + Half;
  }
  return blank ? kZero : scale;
}

// The codes that coordinate descent may choose: `rounded` is the nearest, and `kept` is what storing it leaves.
template <int Half>
struct SignedCodes {
  static constexpr int kStoredPlus = Half;
  static QBENCH_INLINE vfloat rounded(vfloat v) { return signed_code<Half>(v); }
  static QBENCH_INLINE vfloat kept(vfloat code) { return code; }
  static QBENCH_INLINE vfloat divisor(Projection, Projection moved) { return moved.square; }
};

// ggml bounds these from above only, so a negative one wraps around in its byte.
template <int Top>
struct ByteCodes {
  static constexpr int kStoredPlus = 0;
  static QBENCH_INLINE vfloat rounded(vfloat v) { return at_most(nearest(v), Top); }
  static QBENCH_INLINE vfloat kept(vfloat code) { return to_float(truncate_to_int(code) & 0xff); }
  static QBENCH_INLINE vfloat divisor(Projection rest, Projection) { return rest.square; }
};

// Starts from a grid and moves one code at a time while that improves the fit. A negligible peak gives all zeros.
// The Count sub-blocks lie end to end, and take turns because each move waits for the one before.
template <int N, class Codes, int Count>
QBENCH_DEVICE void descend(const vfloat* x, const vfloat* weights, const vfloat* gains, const vfloat* peaks,
                           vint* codes, vfloat* scales) {
  vfloat current[Count * N];
  Projection fits[Count];
  for (int sub = 0; sub < Count; ++sub) {
    for (int i = sub * N; i < sub * N + N; ++i) {
      const vfloat code = Codes::rounded(gains[sub] * x[i]);
      fits[sub] = fits[sub].plus(x[i], weights[i], code);
      current[i] = Codes::kept(code);
    }
  }
  // A pass that moves nothing in a lane would move nothing again, so that lane can wait for the others.
  for (int pass = 0; pass < kDescentPasses; ++pass) {
    vint moves{};
    for (int place = 0; place < N; ++place) {
#pragma GCC unroll 8
      for (int sub = 0; sub < Count; ++sub) {
        const int i = sub * N + place;
        const Projection sums = fits[sub], rest = sums.minus(x[i], weights[i], current[i]);
        const vfloat code = Codes::rounded(x[i] * rest.square / rest.cross);
        const Projection moved = rest.plus(x[i], weights[i], code);
        const auto better = (rest.cross > 0.0f) & (Codes::divisor(rest, moved) > 0.0f) & (code != current[i]) &
                            (moved.cross * moved.cross * sums.square > sums.cross * sums.cross * moved.square);
        current[i] = better ? Codes::kept(code) : current[i];
        fits[sub] = {better ? moved.cross : sums.cross, better ? moved.square : sums.square};
        moves |= better;
      }
    }
    if (!any(moves)) break;
  }
  for (int sub = 0; sub < Count; ++sub) {
    const auto blank = magnitude(peaks[sub]) < kNegligible;
    for (int i = sub * N; i < sub * N + N; ++i) {
      codes[i] = blank ? vint{} : truncate_to_int(current[i]) + Codes::kStoredPlus;
    }
    scales[sub] = blank ? kZero : in_units(fits[sub].cross, fits[sub].square);
  }
}

// Codes up to Top for a block's sub-block scales: the best of 9 grids, then coordinate descent.
template <int N, int Top>
QBENCH_DEVICE vfloat fit_unsigned(const vfloat* x, const vfloat* weights, vint* codes) {
  using Codes = ByteCodes<Top>;
  const auto error_of = [&](vfloat gain, auto code_of) {
    const vfloat scale = 1.0f / gain;
    vfloat error{};
    for (int i = 0; i < N; ++i) {
      const vfloat miss = x[i] - scale * code_of(gain * x[i]);
      error += weights[i] * miss * miss;
    }
    return error;
  };
  const vfloat peak = positive_peak(x, N);
  vfloat best_gain = float(Top) / peak;
  vfloat least = error_of(best_gain, [](vfloat v) { return Codes::kept(nearest(v)); });
  for (int tenths = -4; tenths <= 4; ++tenths) {
    if (tenths == 0) continue;
    const vfloat gain = (Top + 0.1f * tenths) / peak;
    const vfloat error = error_of(gain, [](vfloat v) { return Codes::rounded(v); });
    best_gain = error < least ? gain : best_gain;
    least = lesser(error, least);
  }
  vfloat scale;
  descend<N, Codes, 1>(x, weights, &best_gain, &peak, codes, &scale);
  return scale;
}

}  // namespace qbench::QBENCH_ISA::encoding
