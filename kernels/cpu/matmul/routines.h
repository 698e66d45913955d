// The boundary between the formats and the drivers, which know no format.
#pragma once

#include "matmul/lanes.h"
#include "matmul/weight.h"

namespace qbench::QBENCH_ISA {

// The fused kernel takes this many rows at once, so that each vector of activations is loaded once for them all.
constexpr int kDotRows = 4;
// Every decoder's step divides this.
constexpr int64_t kSpan = 256;

QBENCH_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
QBENCH_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Routines {
  // Decodes `count` weights of a row from `start`, a multiple of kSpan.
  void (*decode)(const Weight& weight, int64_t row, int64_t start, int64_t count, float* out);

  // Copies one token to every `stride`th vector, in the decoder's lane order and padded with zeros to a whole step.
  void (*arrange)(const float* x, int64_t cols, vfloat* out, int stride);

  // dot[n] multiplies kDotRows rows by 2^n arranged tokens. sums[token][i] is the result for rows[i].
  void (*dot[3])(const Weight& weight, const int64_t* rows, const vfloat* x, float4* sums);
};

const Routines& routines_for(const Weight& weight);

}  // namespace qbench::QBENCH_ISA
