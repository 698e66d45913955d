// Rounds columns to the IQ1, IQ2 and IQ3 types with error feedback. Each lane holds one row.
//
// With e = weight - value, the loss is the sum over columns j of  pivot[j] * (e[j] + feedback[j, earlier] . e)^2.
// A group of columns takes the point nearest to the values that would leave it no loss. A sub-block is rounded under
// every scale, and keeps the one with the least loss.
#include "nearest_point.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

constexpr int kLargest = PointJob::kLargestSubBlock;

template <int Width, Signs Kind>
class SubBlock {
  // Eight signs share a parity, so there two points of four are chosen together.
  static constexpr int kGroup = Kind == Signs::even ? 8 : Width, kPoints = kGroup / Width;
  static constexpr bool kShifts = Kind == Signs::shift_of_group || Kind == Signs::shift_of_sub_block;
  using Search = PointSearch<Width, Kind == Signs::even>;

 public:
  struct Choice {
    vfloat loss{}, scale{}, values[kLargest];
    vint halves[kLargest / Width], signs[kLargest / Width];
  };

  // The sub-block starts at column `first`. `targets` holds the feedback of all columns before that.
  SubBlock(const PointJob& job, int first, const vfloat* weights, const vfloat* targets)
      : job_(job), size_(job.sub_block), first_(first), weights_(weights), targets_(targets) {
    for (int i = 0; i < size_; ++i) {
      costs_[i] = 0;
      for (int j = i; j < (i / kGroup + 1) * kGroup; ++j) {
        costs_[i] += job.pivots[first + j] * (j == i ? 1.0f : feedback(j, i) * feedback(j, i));
      }
    }
  }

  Choice best(vfloat unit) const {
    Choice kept, tried;
    for (int trial = 0; trial <= job_.top_scale; ++trial) {
      for (int minus = 0; minus <= (Kind == Signs::shift_of_sub_block); ++minus) {
        round(unit, splat(float(trial)), minus, trial || minus ? tried : kept);
        if (trial || minus) keep_better(tried, kept);
      }
    }
    return kept;
  }

 private:
  QBENCH_INLINE float feedback(int later, int earlier) const {
    return job_.feedback[(first_ + later) * job_.columns + first_ + earlier];
  }

  QBENCH_INLINE void keep_better(const Choice& tried, Choice& kept) const {
    const vint better = tried.loss < kept.loss;
    kept.loss = better ? tried.loss : kept.loss;
    kept.scale = better ? tried.scale : kept.scale;
    for (int i = 0; i < size_; ++i) kept.values[i] = better ? tried.values[i] : kept.values[i];
    for (int k = 0; k < size_ / Width; ++k) {
      kept.halves[k] = better ? tried.halves[k] : kept.halves[k];
      kept.signs[k] = better ? tried.signs[k] : kept.signs[k];
    }
  }

  void round(vfloat unit, vfloat scale, int minus, Choice& out) const {
    const vfloat step = unit * (2.0f * scale + 1.0f);
    vfloat errors[kLargest];
    out.loss = kZero;
    out.scale = scale;
    for (int at = 0; at < size_; at += kGroup) {
      vfloat ideal[kGroup], misses[kGroup];
      for (int j = 0; j < kGroup; ++j) ideal[j] = targets_[at + j];
      for (int i = 0; i < at; ++i) {
        for (int j = 0; j < kGroup; ++j) ideal[j] += feedback(at + j, i) * errors[i];
      }
      for (int i = 0; i < kGroup; ++i) {
        for (int j = i + 1; j < kGroup; ++j) ideal[j] += feedback(at + j, at + i) * (weights_[at + i] - ideal[i]);
      }
      vfloat* values = out.values + at;
      if constexpr (kShifts) {
        snap_shifted(ideal, costs_ + at, step, minus, values, out.halves[at / Width], out.signs[at / Width]);
      } else {
        snap_signed(ideal, costs_ + at, step, values, out.halves + at / Width, out.signs + at / Width);
      }
      for (int j = 0; j < kGroup; ++j) {
        errors[at + j] = weights_[at + j] - values[j];
        vfloat left = misses[j] = ideal[j] - values[j];
        for (int i = 0; i < j; ++i) left += feedback(at + j, at + i) * misses[i];
        out.loss += job_.pivots[first_ + at + j] * left * left;
      }
    }
  }

  static QBENCH_INLINE vint halves_of(const Nearest& point) {
    return point.first * PairedPoints::kMostHalves + point.second;
  }

  QBENCH_INLINE void snap_shifted(const vfloat* x, const float* costs, vfloat step, int minus, vfloat* values,
                                  vint& halves, vint& sign) const {
    const auto search = [&](int is_minus) {
      vfloat moved[Width];
      for (int i = 0; i < Width; ++i) moved[i] = x[i] - step * (is_minus ? -PointJob::kShift : PointJob::kShift);
      return Search(*job_.book, moved, costs, step).plain;
    };
    Nearest point = search(minus);
    sign = splat(minus);
    if (Kind == Signs::shift_of_group) {
      const Nearest other = search(1);
      sign = (other.error < point.error) & 1;
      point.take(sign != 0, other);
    }
    Search::spell(*job_.book, point, values);
    const vfloat shift = sign != 0 ? splat(-PointJob::kShift) : splat(PointJob::kShift);
    for (int i = 0; i < Width; ++i) values[i] = step * (values[i] + shift);
    halves = halves_of(point);
  }

  QBENCH_INLINE void snap_signed(const vfloat* x, const float* costs, vfloat step, vfloat* values, vint* halves,
                                 vint* signs) const {
    vfloat sizes[kGroup];
    vint minuses{}, odd{};
    for (int i = 0; i < kGroup; ++i) {
      sizes[i] = magnitude(x[i]);
      minuses |= (x[i] < 0.0f) & (1 << i);
      odd ^= x[i] < 0.0f;
    }
    Nearest points[kPoints], flipped[kPoints];
    for (int k = 0; k < kPoints; ++k) {
      const Search search(*job_.book, sizes + k * Width, costs + k * Width, step);
      points[k] = search.plain;
      flipped[k] = search.flipped;
    }
    if constexpr (Kind == Signs::even && kPoints == 1) points[0].take(odd, flipped[0]);
    if constexpr (kPoints == 2) {
      const vint in_first = flipped[0].error + points[1].error < points[0].error + flipped[1].error;
      points[0].take(odd & in_first, flipped[0]);
      points[1].take(odd & ~in_first, flipped[1]);
    }
    for (int k = 0; k < kPoints; ++k) Search::spell(*job_.book, points[k], values + k * Width);
    if constexpr (Kind == Signs::even) {
      vfloat least = splat(__builtin_inff());
      vint cheapest = splat(1);
      for (int i = 0; i < kGroup; ++i) {
        const vfloat cost = costs[i] * sizes[i] * values[i];
        cheapest = cost < least ? splat(1 << i) : cheapest;
        least = lesser(cost, least);
      }
      minuses ^= cheapest & odd;
    }
    for (int i = 0; i < kGroup; ++i) values[i] = step * ((minuses & (1 << i)) != 0 ? -values[i] : values[i]);
    for (int k = 0; k < kPoints; ++k) {
      halves[k] = halves_of(points[k]);
      signs[k] = minuses >> (k * Width) & ((1 << Width) - 1);
    }
  }

  const PointJob& job_;
  const int size_, first_;
  const vfloat *weights_, *targets_;
  float costs_[kLargest];  // of a column's squared error, within its group
};

template <int Width, Signs Kind>
void round_rows(const PointJob& job, int64_t row) {
  const int live = job.rows - row < kLanes ? int(job.rows - row) : kLanes, size = job.sub_block;
  const auto read = [&](const float* array, int64_t line) {
    if (live == kLanes) return load<vfloat>(array + line * job.rows + row);
    vfloat some{};
    __builtin_memcpy(&some, array + line * job.rows + row, 4 * live);
    return some;
  };
  const auto write = [&](auto* array, int64_t line, auto values) {
    if (live == kLanes) return store(array + line * job.rows + row, values);
    __builtin_memcpy(array + line * job.rows + row, &values, 4 * live);
  };

  vfloat errors[PointJob::kMostColumns];
  for (int first = 0; first < job.columns; first += size) {
    vfloat weights[kLargest], targets[kLargest];
    for (int at = 0; at < size; at += 8) {
      vfloat sums[8];
      for (int j = 0; j < 8; ++j) sums[j] = read(job.targets, first + at + j);
      for (int i = 0; i < first; ++i) {
        for (int j = 0; j < 8; ++j) sums[j] += job.feedback[(first + at + j) * job.columns + i] * errors[i];
      }
      for (int j = 0; j < 8; ++j) targets[at + j] = sums[j];
    }
    for (int j = 0; j < size; ++j) weights[j] = read(job.errors, first + j);

    const SubBlock<Width, Kind> sub_block(job, first, weights, targets);
    const auto best = sub_block.best(read(job.units, first / size));
    write(job.scales, first / size, truncate_to_int(best.scale));
    for (int j = 0; j < size; ++j) write(job.errors, first + j, errors[first + j] = weights[j] - best.values[j]);
    for (int k = 0; k < size / Width; ++k) {
      vint codes = best.signs[k] << PointJob::kSignShift;
      for (int lane = 0; lane < kLanes; ++lane) codes[lane] |= job.book->indices[best.halves[k][lane]];
      write(job.codes, first / Width + k, codes);
    }
  }
}

}  // namespace

void round_to_points(const PointJob& job) {
  const bool wide = job.book->width == 8;
  const auto round = job.signs == Signs::shift_of_group       ? round_rows<8, Signs::shift_of_group>
                     : job.signs == Signs::shift_of_sub_block ? round_rows<8, Signs::shift_of_sub_block>
                     : job.signs == Signs::each ? (wide ? round_rows<8, Signs::each> : round_rows<4, Signs::each>)
                                                : (wide ? round_rows<8, Signs::even> : round_rows<4, Signs::even>);
#pragma omp parallel for schedule(dynamic) if (job.rows > kLanes)
  for (int64_t row = 0; row < job.rows; row += kLanes) round(job, row);
}

}  // namespace qbench::QBENCH_ISA
