// The walk down a weight's rows that the small-batch kernels share.
#pragma once

#include "matmul/decoder.h"
#include "matmul/routines.h"

namespace qbench::QBENCH_ISA {

// `multiply(row, sums)` gives each token's results for row(0) to row(3). Rows past the last repeat it.
template <int kTokens, class Multiply>
QBENCH_INLINE void sweep(const Weight& shared_weight, const Band& shared_band, Multiply multiply) {
  // Copies, which the compiler knows that no store changes.
  const Weight weight = shared_weight;
  const Band band = shared_band;
  for (int64_t top = band.begin; top < band.end; ++top) {
    const auto index = [&](int r) { return min(top + r * band.apart, band.last); };
    float4 sums[kTokens] = {};
    multiply([&](int r) { return Row(weight, index(r)); }, sums);

    QBENCH_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if (t >= band.tokens) break;
      QBENCH_UNROLL
      for (int r = 0; r < kDotRows; ++r) {
        band.out[t * weight.rows + index(r)] = sums[t][r] + (band.bias ? band.bias[index(r)] : 0);
      }
    }
  }
}

}  // namespace qbench::QBENCH_ISA
