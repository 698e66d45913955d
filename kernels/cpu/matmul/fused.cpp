// Small batches: weights go from packed bytes through registers into dot products, and are never stored.
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {
namespace {

// Tokens are taken in groups of four. The last group has room for 2^n: one, two or four.
QBENCH_INLINE int log_room(int64_t tokens) { return int(min(tokens - 1, 2)); }

}  // namespace

bool multiply_fused(const Weight& weight, const Product& product) {
  const Routines& routines = routines_for(weight);
  const int64_t token_vectors = ceil_div(weight.cols, kSpan) * (kSpan / kLanes);
  const Scratch arranged(ceil_div(product.tokens, 4) * 4 * token_vectors);
  if (!arranged.vectors) return false;

  for (int64_t first = 0; first < product.tokens; first += 4) {
    const int room = 1 << log_room(product.tokens - first);
    for (int t = 0; t < room; ++t) {
      const float* token = product.x + min(first + t, product.tokens - 1) * weight.cols;
      routines.arrange(token, weight.cols, arranged.vectors + first * token_vectors + t, room);
    }
  }

#pragma omp parallel if (worth_threads(weight.rows * weight.cols, product.tokens))
  {
    const int64_t begin = weight.rows * thread_index() / team_size();
    const int64_t end = weight.rows * (thread_index() + 1) / team_size();
    // The rows taken together lie far apart, so that each reads one long stream, which prefetches well.
    const int64_t apart = ceil_div(end - begin, kDotRows);
    for (int64_t row = begin; row < begin + apart; ++row) {
      int64_t rows[kDotRows];
      for (int r = 0; r < kDotRows; ++r) rows[r] = min(row + r * apart, end - 1);

      for (int64_t first = 0; first < product.tokens; first += 4) {
        float4 sums[4];
        routines.dot[log_room(product.tokens - first)](weight, rows, arranged.vectors + first * token_vectors, sums);
        for (int64_t t = first; t < min(first + 4, product.tokens); ++t) {
          for (int r = 0; r < kDotRows; ++r) {
            product.out[t * weight.rows + rows[r]] = sums[t - first][r] + (product.bias ? product.bias[rows[r]] : 0);
          }
        }
      }
    }
  }
  return true;
}

}  // namespace qbench::QBENCH_ISA
