// What the bindings hand to the encoder of the integers other than int8 and int4.
#pragma once

#include "integers.h"
#include "encode.h"

namespace qbench {

struct IntegerJob {
  const float* weight;  // [rows, cols]
  int64_t rows, cols;
  Integers form;
  OutputPlane data, scales, zeros;  // the scales have a row for each band of rows
  float low, high;                  // of the whole matrix, where it has one scale
};

// False when a weight, or a number that it stored, is not finite.
QBENCH_DECLARE(bool encode_integers(const IntegerJob& job))

}  // namespace qbench
