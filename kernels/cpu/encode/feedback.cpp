// Rounds a strip of columns with error feedback, under many scales at once: each lane tries one candidate.
#include "feedback.h"

#include "simd.h"

namespace qbench::QBENCH_ISA {
namespace {

// Each column waits for the one before it, so several vectors go side by side to fill that time.
constexpr int kSideBySide = 4;
// Adding this many gaps and taking them away again rounds to a whole number of gaps.
constexpr float kRounder = 12582912.0f;
constexpr float kLeastStep = 0x1p-126f;
constexpr int32_t kExponentBits = 0x7f800000;

QBENCH_INLINE vfloat nearest_level(const FeedbackJob& job, const float* midpoints, vfloat x) {
  if (job.table) {
    vfloat level = splat(job.table[0]);
    for (int i = 1; i < kTableLevels; ++i) level = x > midpoints[i - 1] ? splat(job.table[i]) : level;
    return level;
  }
  x = x > job.lowest ? x : splat(job.lowest);
  x = x < job.highest ? x : splat(job.highest);
  const vfloat gap = bit_cast<vfloat>(bit_cast<vint>(x) & kExponentBits) * job.relative_gap;
  const vfloat shift = (gap > job.least_gap ? gap : splat(job.least_gap)) * kRounder;
  return (x + shift) - shift;
}

// A step whose reciprocal could overflow counts as 0.
QBENCH_INLINE vfloat gain(vfloat step) { return (step > kLeastStep) | (step < -kLeastStep) ? 1 / step : vfloat{}; }

// Tries N vectors of a row's candidates, from `first` on, and keeps any whose loss is below `least`.
template <int N>
void try_candidates(const FeedbackJob& job, const float* midpoints, int64_t row, const float* targets, int64_t first,
                    float& least) {
  vfloat steps[N], drops[N], gains[N], losses[N], errors[kWidestStrip][N], levels[kWidestStrip][N];
  float given[2][N * kLanes];
  for (int i = 0; i < N * kLanes; ++i) {
    const int64_t at = row * job.candidates + (first + i < job.candidates ? first + i : job.candidates - 1);
    given[0][i] = job.steps[at];
    given[1][i] = job.drops[at];
  }
  for (int n = 0; n < N; ++n) {
    steps[n] = load<vfloat>(given[0] + n * kLanes);
    drops[n] = load<vfloat>(given[1] + n * kLanes);
    gains[n] = gain(steps[n]);
    losses[n] = vfloat{};
  }
  for (int64_t column = 0; column < job.size; ++column) {
    if (job.by_column) {
      steps[0] = splat(job.steps[row * job.size + column]);
      drops[0] = splat(job.drops[row * job.size + column]);
      gains[0] = gain(steps[0]);
    }
    vfloat moved[N];
    for (int n = 0; n < N; ++n) moved[n] = splat(targets[column]);
    for (int64_t earlier = 0; earlier < column; ++earlier) {
      const float share = job.across[column * job.size + earlier];
      for (int n = 0; n < N; ++n) moved[n] += errors[earlier][n] * share;
    }
    for (int n = 0; n < N; ++n) {
      levels[column][n] = nearest_level(job, midpoints, (moved[n] + drops[n]) * gains[n]);
      const vfloat value = levels[column][n] * steps[n] - drops[n], miss = moved[n] - value;
      errors[column][n] = targets[column] - value;
      losses[n] += miss * miss * job.pivots[column];
    }
  }
  int best = -1;
  for (int i = 0; i < N * kLanes; ++i) {
    if (const float loss = losses[i / kLanes][i % kLanes]; loss < least || first + i == 0) {
      least = loss;
      best = i;
    }
  }
  if (best < 0) return;
  job.chosen[row] = first + best;
  for (int64_t column = 0; column < job.size; ++column) {
    job.levels[row * job.size + column] = levels[column][best / kLanes][best % kLanes];
  }
}

// The row's targets, moved by the errors of the rows before it in its band.
void move_targets(const FeedbackJob& job, int64_t top, int64_t row, float* targets) {
  for (int64_t column = 0; column < job.stride; column += kLanes) {
    const auto term = [&](int64_t above) {
      return load<vfloat>(job.errors + above * job.stride + column) * job.down[row * job.band + above - top];
    };
    vfloat sums[kSideBySide] = {};
    int64_t above = top;
    for (; above + kSideBySide <= row; above += kSideBySide) {
      for (int n = 0; n < kSideBySide; ++n) sums[n] += term(above + n);
    }
    for (; above < row; ++above) sums[0] += term(above);
    store(targets + column, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  for (int64_t column = 0; column < job.size; ++column) targets[column] += job.targets[row * job.size + column];
}

void round_row(const FeedbackJob& job, const float* midpoints, int64_t top, int64_t row) {
  float targets[kWidestStrip], least = 0;
  move_targets(job, top, row, targets);
  int64_t first = 0;
  for (; job.candidates - first > kLanes; first += kSideBySide * kLanes) {
    try_candidates<kSideBySide>(job, midpoints, row, targets, first, least);
  }
  if (first < job.candidates) try_candidates<1>(job, midpoints, row, targets, first, least);
  for (int64_t column = 0; column < job.size; ++column) {
    const int64_t chosen = job.by_column ? row * job.size + column : row * job.candidates + job.chosen[row];
    const float value = job.levels[row * job.size + column] * job.steps[chosen] - job.drops[chosen];
    job.errors[row * job.stride + column] = job.targets[row * job.size + column] - value;
  }
}

}  // namespace

void round_strip(const FeedbackJob& job) {
  float midpoints[kTableLevels] = {};
  for (int i = 1; job.table && i < kTableLevels; ++i) midpoints[i - 1] = (job.table[i - 1] + job.table[i]) / 2;
#pragma omp parallel for schedule(static) if (job.rows > job.band)
  for (int64_t top = 0; top < job.rows; top += job.band) {
    for (int64_t row = top; row < top + job.band && row < job.rows; ++row) round_row(job, midpoints, top, row);
  }
}

}  // namespace qbench::QBENCH_ISA
