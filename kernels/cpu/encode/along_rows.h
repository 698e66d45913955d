// Walks along rows of floats, with neighbouring columns in the lanes.
#pragma once

#include "encode/lanes.h"

namespace qbench::QBENCH_ISA::encoding {

// Below this many weights, waking the threads costs more than they save.
constexpr int64_t kThreadedWeights = 1 << 15;

// Calls visit(values, column, count) along a row. The last values are padded with zeros.
template <class Visit>
QBENCH_INLINE void for_each_vector(const float* row, int64_t cols, Visit visit) {
  int64_t column = 0;
  for (; column + kLanes <= cols; column += kLanes) visit(load<vfloat>(row + column), column, kLanes);
  if (column == cols) return;
  vfloat rest{};
  __builtin_memcpy(&rest, row + column, (cols - column) * sizeof(float));
  visit(rest, column, int(cols - column));
}

// encode(values, row) returns the lanes that met a number that is not finite.
template <class Job, class Encode>
bool for_each_row(const Job& job, Encode encode) {
  bool finite = true;
#pragma omp parallel for schedule(dynamic, 16) reduction(&& : finite) if (job.rows * job.cols >= kThreadedWeights)
  for (int64_t row = 0; row < job.rows; ++row) finite = !any(encode(job.weight + row * job.cols, row)) && finite;
  return finite;
}

// The bits of magnitudes sort as the magnitudes do, with NaN above all.
QBENCH_INLINE vint raise_peaks(vint peaks, const float* values, int64_t count) {
  for_each_vector(values, count, [&](vfloat v, int64_t, int) {
    const vint size = bits_of(magnitude(v));
    peaks = size > peaks ? size : peaks;
  });
  return peaks;
}

QBENCH_INLINE int32_t largest_lane(vint v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_epi32(__m512i(v));
#else
  int32_t largest = v[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = v[lane] > largest ? v[lane] : largest;
  return largest;
#endif
}

}  // namespace qbench::QBENCH_ISA::encoding
