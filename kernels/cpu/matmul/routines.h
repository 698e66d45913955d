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

// Some rows of a weight times a few tokens, whose results start at `out`. Each row in [begin, end) is taken together
// with the kDotRows - 1 that lie multiples of `apart` below it, as far as `last`.
struct Band {
  int64_t begin, end, apart, last, tokens;
  float* out;
  const float* bias;
};

using Dot = void (*)(const Weight& weight, const Band& band, const vfloat* arranged);

struct Routines {
  // Decodes `count` weights of a row from `start`, a multiple of kSpan.
  void (*decode)(const Weight& weight, int64_t row, int64_t start, int64_t count, float* out);

  // Copies one token to every `stride`th vector, in the decoder's lane order and padded with zeros to a whole step.
  void (*arrange)(const float* x, int64_t cols, vfloat* out, int stride);

  // dot[n] takes 2^n tokens.
  Dot dot[3];
};

struct IntegerRoutines {
  // Writes one token, in no more room than its floats take. False if rounding it would cost accuracy.
  bool (*arrange)(const float* x, int64_t cols, vfloat* out);
  Dot dot;
};

const Routines& routines_for(const Weight& weight);
// The parts of `routines_for` that are in routines_integers.cpp, routines_floats.cpp and routines_iq.cpp.
const Routines& bit_stream_routines_for(const Weight& weight);
const Routines& float_routines_for(const Weight& weight);
const Routines& iq_routines_for(const Weight& weight);
// Null where the layout or the CPU has none.
const IntegerRoutines* integer_routines_for(const Weight& weight);

}  // namespace qbench::QBENCH_ISA
