// What the bindings hand to the rounding of one strip of columns. The terms are those of reference/feedback.py.
#pragma once

#include <cstdint>

#include "isa.h"

namespace qbench {

constexpr int kWidestStrip = 256, kTableLevels = 16;
// A row of `errors` is a whole number of the widest vectors.
constexpr int kErrorAlignment = 16;

struct FeedbackJob {
  int64_t rows, size, candidates, band, stride;
  bool by_column;  // there is one candidate, and `steps` and `drops` are [rows, size]
  float lowest, highest, least_gap, relative_gap;
  const float* table;    // [kTableLevels], or null
  const float* targets;  // [rows, size]
  const float* steps;    // [rows, candidates]
  const float* drops;    // [rows, candidates]
  const float* across;   // [size, size]
  const float* pivots;   // [size]
  const float* down;     // [rows, band], or null with a band of 1
  float* errors;         // [rows, stride], all zeros
  float* levels;         // [rows, size]
  int64_t* chosen;       // [rows]
};

QBENCH_DECLARE(void round_strip(const FeedbackJob& job))

}  // namespace qbench
