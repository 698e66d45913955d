// The search that the IQ2 and IQ3 types share. Each lane holds one block; a `Type` of grid_blocks.h describes it.
// Every float32 operation, and the order of every sum, decides bytes. The twin is reference/encode_grid.py.
#pragma once

#include "block.h"
#include "grid_points.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

// Which of a sub-block's points are snapped again, at the scale that the best trial found.
enum class Revisit { all, stand_ins, all_if_any_stand_in };

// A sub-block as  scale * sign * magnitude,  with the magnitudes from the codebook.
template <class Type>
class SubBlockFit {
  using Points = typename Type::Points;
  static constexpr int kSize = Type::kSubBlock, kStep = Points::kSize, kTrials = 2 * Type::kReach + 1;

 public:
  static constexpr int kPoints = kSize / kStep, kSignBytes = kSize / 8;

  vfloat scale;
  vint blank;              // too small to search
  vint points[kPoints]{};  // candidates; 0 is the codebook's first and smallest
  vint signs[kSignBytes]{};

  QBENCH_DEVICE SubBlockFit(Lattice lattice, const vfloat* x, const vfloat* weights)
      : lattice_(lattice), weights_(weights) {
    for (int k = 0; k < kSignBytes; ++k) signs[k] = take_signs(x + 8 * k, weights + 8 * k, sizes_ + 8 * k);
    for (int i = 0; i < kSize; ++i) {
      snap_weights_[i] = root(weights[i]);
      moments_[i] = weights[i] * sizes_[i];
    }
    vfloat span = positive_peak(sizes_, kSize);
    blank = Type::is_negligible(span);
    scale = span / float(Points::kTop);
    if constexpr (Type::kFitsSpan) {
      vint unused[kSize];
      scale = fit_unsigned<kSize, Points::kLevels + 1>(sizes_, weights, unused);
      span = scale * float(Points::kLevels);
      blank |= span <= 0.0f;
    }
    revisit(sweep(span));

    // A value that gave up its sign can outweigh the rest. Scales are stored without one.
    for (vint& byte : signs) byte = (scale < 0.0f ? ~byte : byte) & ~blank & (Type::kEvenSigns ? 0x7f : 0xff);
    for (vint& point : points) point &= ~blank;
    scale = blank ? kZero : magnitude(scale);
  }

 private:
  // Where only an even number of eight signs can be minus, the value that matters least takes the wrong one.
  static QBENCH_INLINE vint take_signs(const vfloat* x, const vfloat* weights, vfloat* sizes) {
    vint byte{}, odd{};
    for (int i = 0; i < 8; ++i) {
      byte |= (x[i] < 0.0f) & (1 << i);
      odd ^= x[i] < 0.0f;
    }
    if constexpr (Type::kEvenSigns) {
      vfloat least = weights[0] * x[0] * x[0];
      vint cheapest = splat(1);
      for (int i = 1; i < 8; ++i) {
        const vfloat cost = weights[i] * x[i] * x[i];
        cheapest = cost < least ? splat(1 << i) : cheapest;
        least = lesser(cost, least);
      }
      byte ^= cheapest & odd;
    }
    for (int i = 0; i < 8; ++i) sizes[i] = (byte & (1 << i)) != 0 ? -x[i] : x[i];
    return byte;
  }

  // Snaps point k of each wanted lane, at each of Count scales. A lane's trials run together because they mostly share
  // one list, whose length the CPU then predicts.
  template <int Count>
  QBENCH_INLINE void snap(int k, vint wanted, const vfloat* gains, const vfloat* scales, vint (*found)[kPoints]) const {
    vint numbers[Count];
    for (int trial = 0; trial < Count; ++trial) numbers[trial] = Points::round(sizes_ + k * kStep, gains[trial]);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!wanted[lane]) continue;
      const typename Points::Target target(sizes_ + k * kStep, snap_weights_ + k * kStep, lane);
      for (int trial = 0; trial < Count; ++trial) {
        const auto decode = [scale = scales[trial][lane]](vfloat sizes) { return scale * sizes; };
        found[trial][k][lane] = target.snap(lattice_, numbers[trial][lane], decode);
      }
    }
  }

  QBENCH_INLINE Projection project(const vint* found) const {
    Projection sums;
    for (int k = 0; k < kPoints; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kStep; ++i) {
        const vfloat size = Points::magnitude_at(found[k], i);
        sums = {sums.cross + moments_[k * kStep + i] * size, sums.square + weights_[k * kStep + i] * size * size};
      }
    }
    return sums;
  }

  // Stretches `span` over a little less and a little more than the lattice. Returns the lanes where a trial helped.
  QBENCH_DEVICE vint sweep(vfloat span) {
    vfloat gains[kTrials], scales[kTrials];
    for (int trial = 0; trial < kTrials; ++trial) {
      gains[trial] = (Points::kTop + (trial - Type::kReach) * Type::kStride) / span;
      scales[trial] = 1.0f / gains[trial];
    }
    vint found[kTrials][kPoints]{};
    for (int k = 0; k < kPoints; ++k) snap<kTrials>(k, ~blank, gains, scales, found);

    vfloat merit{};
    vint helped{};
    for (const auto& trial : found) {
      const Projection sums = project(trial);
      const vint better = (sums.square > 0.0f) & (sums.cross * sums.cross > merit * sums.square);
      scale = better ? sums.cross / sums.square : scale;
      merit = better ? scale * sums.cross : merit;
      for (int k = 0; k < kPoints; ++k) points[k] = better ? trial[k] : points[k];
      helped |= better;
    }
    return helped;
  }

  QBENCH_DEVICE void revisit(vint helped) {
    vint lanes{};
    if (Type::kRevisit == Revisit::all) lanes = ~lanes;
    if (Type::kRevisit == Revisit::all_if_any_stand_in) lanes = ~helped;  // points that no trial chose count too
    for (const vint point : points) lanes |= Points::is_stand_in(point);
    lanes &= (scale > 0.0f) & ~blank;
    const vfloat gain = 1.0f / scale;
    for (int k = 0; k < kPoints; ++k) {
      const vint wanted = Type::kRevisit == Revisit::stand_ins ? lanes & Points::is_stand_in(points[k]) : lanes;
      snap<1>(k, wanted, &gain, &scale, &points);
    }
    const Projection sums = project(points);
    scale = lanes & (sums.square > 0.0f) ? sums.cross / sums.square : scale;
  }

  Lattice lattice_;
  const vfloat* weights_;
  vfloat sizes_[kSize], snap_weights_[kSize], moments_[kSize];
};

// A block's sub-blocks, and their scales as odd multiples of one unit.
template <class Type>
struct GridFit {
  using Fit = SubBlockFit<Type>;
  static constexpr int kSize = Type::kSubBlock, kCount = 256 / kSize;

  vint indices[kCount * Fit::kPoints], signs[32], scales[kCount], blanks[kCount];
  vint empty, faults{};
  vfloat unit;

  QBENCH_DEVICE GridFit(Lattice lattice, const Source& source) {
    const vfloat variance = Type::kVarianceFactor * add_squares(source.x, 256) / 256.0f;
    vfloat weights[kSize], steps[kCount];
    for (int sub = 0; sub < kCount; ++sub) {
      const vfloat* x = source.x + sub * kSize;
      if (source.importance) {
        emphasize<kSize>(x, source.importance + sub * kSize, variance, weights);
      } else {
        for (int i = 0; i < kSize; ++i) weights[i] = Type::kPlainFloor * variance + x[i] * x[i];
      }
      const Fit fit(lattice, x, weights);
      for (int k = 0; k < Fit::kPoints; ++k) indices[sub * Fit::kPoints + k] = Type::Points::index_of(fit.points[k]);
      for (int k = 0; k < Fit::kSignBytes; ++k) signs[sub * Fit::kSignBytes + k] = fit.signs[k];
      steps[sub] = fit.scale;
      blanks[sub] = fit.blank;
      faults |= not_finite(fit.scale);
    }
    const vfloat peak = positive_peak(steps, kCount), exact = peak / 31.0f, gain = 1.0f / exact;
    empty = peak == 0.0f;
    unit = exact * Type::kUnitFactor;
    for (int sub = 0; sub < kCount; ++sub) scales[sub] = truncate_to_int(odd_level(gain * steps[sub], 16)) & ~empty;
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
