// The point of a whole codebook that lies nearest, for one row in each lane.
// An error is a sum over weights, so it is tabled for each possible half of a point, and a point costs one minimum.
#pragma once

#include "lanes.h"
#include "point_rounding.h"

namespace qbench::QBENCH_ISA::encoding {

// An error that is not negative sorts as its bits do. Its lowest bits give way to a half's number.
constexpr int kTagMask = 127;

struct Nearest {
  vfloat error = splat(__builtin_inff());
  vint first{}, second{};

  QBENCH_INLINE void offer(vfloat first_error, int first_half, vint tagged) {
    const vfloat sum = first_error + from_bits(tagged & ~kTagMask);
    const vint better = sum < error;
    first = better ? splat(first_half) : first;
    second = better ? tagged & kTagMask : second;
    error = lesser(sum, error);
  }

  QBENCH_INLINE void take(vint lanes, const Nearest& other) {
    error = lanes ? other.error : error;
    first = lanes ? other.first : first;
    second = lanes ? other.second : second;
  }
};

// `plain` is the nearest point. With Flips, `flipped` is the nearest if exactly one weight takes the wrong sign.
template <int Width, bool Flips>
struct PointSearch {
  static constexpr int kLevels = Width == 8 ? 3 : 8, kHalves = Width == 8 ? 81 : 64;

  Nearest plain, flipped;

  // `weights` weigh the squared errors of `x`.
  PointSearch(const PairedPoints& book, const vfloat* x, const float* weights, vfloat scale) {
    const Table<Width / 2> firsts(book, x, weights, scale), seconds(book, x + Width / 2, weights + Width / 2, scale);
    vint tagged[kHalves], tagged_flipped[kHalves];
    for (int half = 0; half < kHalves; ++half) {
      tagged[half] = (bits_of(seconds.plain[half]) & ~kTagMask) | half;
      if (Flips) tagged_flipped[half] = (bits_of(seconds.flipped[half]) & ~kTagMask) | half;
    }
    Nearest best, best_flipped;
    for (int half = 0; half < kHalves; ++half) {
      const uint8_t *next = book.seconds + book.starts[half], *end = book.seconds + book.starts[half + 1];
      if (next == end) continue;
      vint least = tagged[*next], least_flipped = Flips ? tagged_flipped[*next] : vint{};
      while (++next < end) {
        least = lower(least, tagged[*next]);
        if (Flips) least_flipped = lower(least_flipped, tagged_flipped[*next]);
      }
      best.offer(firsts.plain[half], half, least);
      if (!Flips) continue;
      best_flipped.offer(firsts.flipped[half], half, least);
      best_flipped.offer(firsts.plain[half], half, least_flipped);
    }
    plain = best;
    flipped = best_flipped;
  }

  // The levels of a point's weights.
  static QBENCH_INLINE void spell(const PairedPoints& book, const Nearest& point, vfloat* levels) {
    vfloat rest{};
    for (int i = 0; i < Width; ++i) {
      if (i % (Width / 2) == 0) rest = to_float(i ? point.second : point.first);
      const vfloat higher = to_float(truncate_to_int((rest + 0.5f) * (1.0f / kLevels)));
      const vfloat digit = rest - higher * float(kLevels);
      levels[i] = splat(book.levels[0]);
      for (int level = 1; level < kLevels; ++level) levels[i] = digit == float(level) ? book.levels[level] : levels[i];
      rest = higher;
    }
  }

 private:
  static QBENCH_INLINE vint lower(vint a, vint b) { return a < b ? a : b; }

  // The error of each choice of levels for Count weights.
  template <int Count>
  struct Table {
    static constexpr int kSize = Count == 1 ? kLevels : Count == 2 ? kLevels * kLevels : kHalves;
    vfloat plain[kSize], flipped[Flips ? kSize : 1];

    QBENCH_INLINE Table(const PairedPoints& book, const vfloat* x, const float* weights, vfloat scale) {
      if constexpr (Count == 1) {
        for (int level = 0; level < kLevels; ++level) {
          const vfloat value = scale * book.levels[level], miss = *x - value, far = *x + value;
          plain[level] = *weights * miss * miss;
          if (Flips) flipped[level] = *weights * far * far;
        }
      } else {
        using Part = Table<Count / 2>;
        const Part low(book, x, weights, scale), high(book, x + Count / 2, weights + Count / 2, scale);
        for (int h = 0; h < Part::kSize; ++h) {
#pragma GCC unroll 9
          for (int l = 0; l < Part::kSize; ++l) {
            const int both = h * Part::kSize + l;
            plain[both] = low.plain[l] + high.plain[h];
            if (Flips) flipped[both] = lesser(low.flipped[l] + high.plain[h], low.plain[l] + high.flipped[h]);
          }
        }
      }
    }
  };
};

}  // namespace qbench::QBENCH_ISA::encoding
