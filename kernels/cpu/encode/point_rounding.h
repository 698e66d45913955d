// What the bindings hand to the rounding of columns to a codebook, with error feedback.
// The twin is reference/points.py.
#pragma once

#include <cstdint>

#include "isa.h"

namespace qbench {

// What a group of weights stores beside its point, in the order of `Signs` in ggml/codebook_types.py.
enum class Signs { each, even, shift_of_group, shift_of_sub_block };

// A codebook's points, as pairs of halves. A half is the number whose digits, lowest first, are its weights' levels.
struct PairedPoints {
  static constexpr int kMostHalves = 81, kMostPoints = 2048;

  int width;  // of a point: 8 weights of 3 levels, or 4 of 8
  float levels[8];
  // The points whose first half is h have the second halves from seconds[starts[h]] up to seconds[starts[h + 1]].
  int16_t starts[kMostHalves + 1];
  uint8_t seconds[kMostPoints];
  int16_t indices[kMostHalves * kMostHalves];  // in the codebook, by first * kMostHalves + second
};

// Some whole sub-blocks of columns, in the order of their rounding. Each array of two axes has a column in a row.
struct PointJob {
  static constexpr int kMostColumns = 256, kLargestSubBlock = 32, kSignShift = 16;
  static constexpr float kShift = 0.125f;  // IQ1 adds this to every level, or takes it away

  const PairedPoints* book;
  Signs signs;
  int sub_block, top_scale;
  int64_t columns, rows;
  const float* targets;   // [columns, rows]: the weights, plus what earlier columns feed back
  const float* feedback;  // [columns, columns]
  const float* pivots;    // [columns]
  const float* units;     // [sub-blocks, rows]
  float* errors;          // [columns, rows]: the weights at first, and at last the weights minus their values
  int32_t* scales;        // [sub-blocks, rows]
  int32_t* codes;         // [columns / width, rows]: signs << kSignShift | the point's index
};

QBENCH_DECLARE(void round_to_points(const PointJob& job))

}  // namespace qbench
