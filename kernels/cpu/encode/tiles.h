// Moves data between memory and lanes. A tile is kLanes rows, one for each lane, so the lanes walk the same columns
// in step: they share an importance, and a block's second-level search is as parallel as its sub-blocks' are.
#pragma once

#include <utility>

#include "encode.h"
#include "lanes.h"

namespace qbench::QBENCH_ISA::encoding {

// Swaps the off-diagonal Step x Step squares of a matrix, in two of its rows that lie Step apart.
template <int Step, int... Lane>
QBENCH_INLINE void swap_squares(vfloat& a, vfloat& b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  const vfloat upper = __builtin_shufflevector(a, b, (Lane & Step ? kLanes + Lane - Step : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & Step ? kLanes + Lane : Lane + Step)...);
#else
  const vfloat upper = __builtin_shuffle(a, b, vint{(Lane & Step ? kLanes + Lane - Step : Lane)...});
  b = __builtin_shuffle(a, b, vint{(Lane & Step ? kLanes + Lane : Lane + Step)...});
#endif
  a = upper;
}

template <int Step = kLanes / 2>
QBENCH_INLINE void transpose(vfloat* square) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Step)) swap_squares<Step>(square[i], square[i + Step], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Step > 1) transpose<Step / 2>(square);
}

class Tile {
 public:
  vint faults{};  // non-zero in a lane that met a number out of range

  Tile(const EncodeJob& job, int64_t first_row)
      : first_row_(first_row), live_(job.rows - first_row < kLanes ? int(job.rows - first_row) : kLanes) {
    // Lanes beyond the last row repeat the first, and are never written.
    for (int lane = 0; lane < kLanes; ++lane) {
      rows_[lane] = job.weight + (first_row + (lane < live_ ? lane : 0)) * job.cols;
    }
  }

  int64_t first_row() const { return first_row_; }

  // x[i] becomes column `column + i`. A magnitude that is not below `limit` is a fault.
  void read(int64_t column, int count, vfloat* x, float limit = __builtin_inff()) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      vfloat square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<vfloat>(rows_[lane] + column + i);
      transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) x[i + k] = square[k];
    }
    for (; i < count; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) x[i][lane] = rows_[lane][column + i];
    }
    vint found{};
    for (i = 0; i < count; ++i) found |= ~(magnitude(x[i]) < limit);
    faults |= found;
  }

  // Stores the first `count` bytes of each lane's words at `offset` in that lane's row.
  QBENCH_INLINE void write(OutputPlane plane, int64_t offset, const vint* words, int count) const {
    for (int lane = 0; lane < live_; ++lane) {
      uint8_t* out = plane.bytes + (first_row_ + lane) * plane.row_bytes + offset;
      int i = 0;
      for (; i + 4 <= count; i += 4) store<int32_t>(out + i, words[i / 4][lane]);
      for (; i < count; ++i) out[i] = uint8_t(words[i / 4][lane] >> (i % 4 * 8));
    }
  }

 private:
  const float* rows_[kLanes];
  int64_t first_row_;
  int live_;
};

// Enough columns for a task to outweigh handing it out, and few enough that a short, wide weight keeps threads busy.
constexpr int64_t kTaskColumns = 2048;

// Calls encode(tile, begin, end) on all threads, over column ranges that start at multiples of `unit`.
template <class Encode>
bool for_each_tile(const EncodeJob& job, int64_t unit, Encode encode) {
  const int64_t span = (kTaskColumns + unit - 1) / unit * unit, spans = (job.cols + span - 1) / span;
  const int64_t tasks = (job.rows + kLanes - 1) / kLanes * spans;
  bool finite = true;
#pragma omp parallel for schedule(dynamic) reduction(&& : finite) if (tasks > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    Tile tile(job, task / spans * kLanes);
    const int64_t begin = task % spans * span;
    encode(tile, begin, begin + span < job.cols ? begin + span : job.cols);
    finite = finite && !any(tile.faults);
  }
  return finite;
}

}  // namespace qbench::QBENCH_ISA::encoding
