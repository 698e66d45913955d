// IQ1_S and IQ1_M: value = unit * (2 * scale + 1) * (level + shift). Eight levels of -1, 0 or 1 are a point of a
// codebook, a shift is 1/8 or -1/8, and a sub-block has a 3-bit scale. Each lane holds one block.
// Every float32 operation, and the order of every sum, decides bytes. The twin is reference/encode_iq1.py.
#pragma once

#include "block.h"
#include "grid_points.h"
#include "search.h"

namespace qbench::QBENCH_ISA::encoding {

constexpr float kOneBitShift = 0.125f;

QBENCH_INLINE vfloat shift_of(vint minus) { return minus != 0 ? splat(-kOneBitShift) : splat(kOneBitShift); }

// A sub-block's values in rising order, equal ones as they came.
template <int N>
struct Sorted {
  vint ranks[N]{}, sources[N]{};
  vfloat x[N]{}, weights[N]{};

  QBENCH_DEVICE Sorted(const vfloat* values, const vfloat* their_weights) {
    for (int i = 0; i < N; ++i) {
      vint rank = ranks[i];
      for (int j = i + 1; j < N; ++j) {
        const vint is_later = (values[j] < values[i]) & 1;
        rank += is_later;
        ranks[j] += 1 - is_later;
      }
      ranks[i] = rank;
      for (int lane = 0; lane < kLanes; ++lane) {
        x[rank[lane]][lane] = values[i][lane];
        weights[rank[lane]][lane] = their_weights[i][lane];
        sources[rank[lane]][lane] = i;
      }
    }
  }
};

// The best way found to cut sorted values in three: those before `low` take the level -1, and those from `high` take 1.
struct Cut {
  vfloat scale{}, merit = splat(-__FLT_MAX__);
  vint choice = splat(-1);

  // Bits 0 and 1 of `minuses` are the shifts' signs, for the even and the odd points.
  QBENCH_INLINE void offer(vfloat cross, vfloat square, int low, int high, int minuses) {
    const vint better = (square > 0.0f) & (cross * cross > merit * square);
    scale = better ? cross / square : scale;
    merit = better ? scale * cross : merit;
    choice = better ? splat(low << 16 | high << 8 | minuses) : choice;
  }

  QBENCH_INLINE vint low() const { return choice >> 16; }
  QBENCH_INLINE vint high() const { return choice >> 8 & 0xff; }
};

// One shift for 32 values, so running sums give each cut's.
QBENCH_DEVICE inline Cut best_cut(const Sorted<32>& sorted) {
  vfloat moments[33], masses[33];
  moments[0] = masses[0] = kZero;
  for (int i = 0; i < 32; ++i) {
    moments[i + 1] = moments[i] + sorted.weights[i] * sorted.x[i];
    masses[i + 1] = masses[i] + sorted.weights[i];
  }
  Cut cut;
  for (int low = 0; low <= 32; ++low) {
    for (int high = low; high <= 32; ++high) {
      const int ends[4] = {0, low, high, 32};
#pragma GCC unroll 2
      for (int minus = 0; minus < 2; ++minus) {
        vfloat cross{}, square{};
#pragma GCC unroll 3
        for (int part = 0; part < 3; ++part) {
          const float level = float(part - 1) + (minus ? -kOneBitShift : kOneBitShift);
          cross += (moments[ends[part + 1]] - moments[ends[part]]) * level;
          square += (masses[ends[part + 1]] - masses[ends[part]]) * level * level;
        }
        cut.offer(cross, square, low, high, 3 * minus);
      }
    }
  }
  return cut;
}

// A shift for each half of 16 values. A cut's sums run over all the values in order, so cuts share only their starts.
QBENCH_DEVICE inline Cut best_cut(const Sorted<16>& sorted) {
  // For each of the four choices of shifts, in the order in which they are tried.
  struct Sums {
    vfloat cross[4]{}, square[4]{};

    QBENCH_INLINE void add(const Sums& other) {
      for (int k = 0; k < 4; ++k) {
        cross[k] += other.cross[k];
        square[k] += other.square[k];
      }
    }
  };
  const auto minuses_of = [](int k) { return k >> 1 | (k & 1) << 1; };
  Sums terms[3][16];
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < 4; ++k) {
      const vint is_minus = minuses_of(k) & (sorted.sources[i] < 8 ? splat(1) : splat(2));
      for (int part = 0; part < 3; ++part) {
        const vfloat level = float(part - 1) + shift_of(is_minus), weighted = sorted.weights[i] * level;
        terms[part][i].cross[k] = weighted * sorted.x[i];
        terms[part][i].square[k] = weighted * level;
      }
    }
  }
  Cut cut;
  Sums to_low;
  for (int low = 0; low <= 16; ++low) {
    Sums to_high = to_low;
    for (int high = low; high <= 16; ++high) {
      Sums whole = to_high;
      for (int i = high; i < 16; ++i) whole.add(terms[2][i]);
      for (int k = 0; k < 4; ++k) cut.offer(whole.cross[k], whole.square[k], low, high, minuses_of(k));
      if (high < 16) to_high.add(terms[1][high]);
    }
    if (low < 16) to_low.add(terms[0][low]);
  }
  return cut;
}

// A block's sub-blocks of N values. Each takes its best cut, and then the codebook's points near that.
template <int N>
class OneBitFit {
  using Points = encoding::Points<8, 3>;
  static constexpr int kCount = 256 / N;

 public:
  vint indices[32], minuses[32];  // for each point
  vint scales[kCount], faults{};
  vfloat unit;

  // A sub-block whose peak is under `negligible` is not searched.
  QBENCH_DEVICE OneBitFit(Lattice lattice, const Source& source, float negligible) : x_(source.x) {
    if (source.importance) {
      emphasize<256>(x_, source.importance, 2.0f * add_squares(x_, 256) / 256.0f, weights_);
    } else {
      for (int i = 0; i < 256; ++i) weights_[i] = x_[i] * x_[i];
    }
    vfloat steps[kCount];
    for (int sub = 0; sub < kCount; ++sub) {
      steps[sub] = fit(lattice, sub * N, negligible);
      faults |= not_finite(steps[sub]);
    }
    const vfloat peak = positive_peak(steps, kCount);
    empty_ = peak == 0.0f;
    unit = peak / 15.0f;
    const vfloat gain = 1.0f / unit;
    for (int sub = 0; sub < kCount; ++sub) scales[sub] = truncate_to_int(odd_level(gain * steps[sub], 8)) & ~empty_;
    for (vint& minus : minuses) minus &= ~empty_;
  }

  // The unit with the least error under the scales as they are stored.
  QBENCH_DEVICE vfloat fitted_unit() const {
    Projection sums;
    for (int k = 0; k < 32; ++k) add_point(k, to_float(2 * scales[k * 8 / N] + 1), sums);
    return ~empty_ & (sums.square > 0.0f) ? sums.cross / sums.square : unit;
  }

 private:
  static QBENCH_INLINE vfloat level_of(vfloat odd_number, vfloat shift) { return 0.5f * (odd_number - 3.0f) + shift; }

  QBENCH_INLINE void add_point(int k, vfloat factor, Projection& sums) const {
    for (int i = 0; i < 8; ++i) {
      const vfloat level = level_of(Points::magnitude_at(points_[k], i), shift_of(minuses[k])) * factor;
      const vfloat weighted = weights_[8 * k + i] * level;
      sums = {sums.cross + weighted * x_[8 * k + i], sums.square + weighted * level};
    }
  }

  // Returns the scale of the sub-block that starts at `first`.
  QBENCH_DEVICE vfloat fit(Lattice lattice, int first, float negligible) {
    const Sorted<N> sorted(x_ + first, weights_ + first);
    const Cut cut = best_cut(sorted);
    const vint blank = (magnitude(signed_peak(x_ + first, N)) < negligible) | (cut.choice < 0);
    // Scales are stored without a sign, so a negative one mirrors the levels and the shifts.
    const vint mirrored = cut.scale < 0.0f;
    const vfloat scale = mirrored ? -cut.scale : cut.scale;

    vint has_stand_in{};
    Projection sums;
    for (int at = 0; at < N; at += 8) {
      const int k = (first + at) / 8;
      vint number{};
      for (int i = at + 7; i >= at; --i) {
        // A comparison gives -1 where it holds.
        const vint level = (sorted.ranks[i] < cut.low()) - (sorted.ranks[i] >= cut.high());
        number = 3 * number + (mirrored ? 1 - level : 1 + level);
      }
      minuses[k] = ((cut.choice >> (at / 8 % 2)) ^ mirrored) & ~blank & 1;
      points_[k] = vint{};  // the codebook's first point is all -1
      for (int lane = 0; lane < kLanes; ++lane) {
        if (blank[lane]) continue;
        const vfloat own_scale = splat(scale[lane]), shift = splat(shift_of(minuses[k])[lane]);
        const auto decode = [&](vfloat odd_numbers) { return own_scale * level_of(odd_numbers, shift); };
        points_[k][lane] = Points::Target(x_ + 8 * k, weights_ + 8 * k, lane).snap(lattice, number[lane], decode);
      }
      indices[k] = Points::index_of(points_[k]);
      has_stand_in |= Points::is_stand_in(points_[k]);
      add_point(k, splat(1.0f), sums);
    }
    const vint refits = has_stand_in & (sums.cross > 0.0f) & (sums.square > 0.0f);
    return blank ? kZero : refits ? sums.cross / sums.square : scale;
  }

  const vfloat* x_;
  vfloat weights_[256];
  vint points_[32], empty_;  // the points are a `Lattice`'s candidates
};

// fp16 unit | 32 low bytes of indices | 8 times 16 bits: four indices' high bits, the scale and the shift's sign
struct IQ1_S : Block<256, 50> {
  QBENCH_DEVICE IQ1_S(Lattice lattice, const Source& source) {
    const OneBitFit<32> fit(lattice, source, 1e-12f);
    put_half(0, fit.unit * 1.125f);
    put_bits<0, 8, 1>(2, fit.indices);
    for (int sub = 0; sub < 8; ++sub) {
      vint word = fit.scales[sub] << 12 | fit.minuses[4 * sub] << 15;
      for (int k = 0; k < 4; ++k) word |= fit.indices[4 * sub + k] >> 8 << (3 * k);
      put_byte(34 + 2 * sub, word);
      put_byte(35 + 2 * sub, word >> 8);
    }
    overflow |= fit.faults;
  }
};

// 32 low bytes of indices | 32 nibbles: an index's high bits and its shift's sign | 4 times 16 bits: four scales, and
// a nibble of the fp16 unit
struct IQ1_M : Block<256, 56> {
  QBENCH_DEVICE IQ1_M(Lattice lattice, const Source& source) {
    const OneBitFit<16> fit(lattice, source, 1e-7f);
    vint tops[32];
    for (int k = 0; k < 32; ++k) tops[k] = fit.indices[k] >> 8 | fit.minuses[k] << 3;
    put_bits<0, 8, 1>(0, fit.indices);
    put_bits<0, 4, 1>(32, tops);
    const vint unit = to_half(fit.fitted_unit() * 1.1125f);
    for (int quarter = 0; quarter < 4; ++quarter) {
      vint word = unit >> (4 * quarter) << 12;
      for (int k = 0; k < 4; ++k) word |= fit.scales[4 * quarter + k] << (3 * k);
      put_byte(48 + 2 * quarter, word);
      put_byte(49 + 2 * quarter, word >> 8);
    }
    overflow = fit.faults | is_half_infinite(unit);
  }
};

}  // namespace qbench::QBENCH_ISA::encoding
