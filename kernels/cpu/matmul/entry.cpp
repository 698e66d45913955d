// The kernels that the bindings call.
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {

void decode(const Weight& weight, const int64_t* indices, int64_t count, float* out) {
  const Routines& routines = routines_for(weight);
#pragma omp parallel for schedule(static) if (worth_threads(count * weight.cols))
  for (int64_t i = 0; i < count; ++i) {
    routines.decode(weight, indices ? indices[i] : i, 0, weight.cols, out + i * weight.cols);
  }
}

bool linear(const Weight& weight, const Product& product) {
  if (weight.rows == 0 || product.tokens == 0) return true;
  if (weight.cols == 0) {
    for (int64_t i = 0; i < product.tokens * weight.rows; ++i) {
      product.out[i] = product.bias ? product.bias[i % weight.rows] : 0;
    }
    return true;
  }
  // The tiled kernel pads tokens to whole vectors. The fused one decodes again for every four tokens, so it is the
  // faster for a small batch, and for a few tokens left over from a large one.
  constexpr int64_t kFewestTiled = kLanes == 16 ? 13 : kLanes == 8 ? 7 : 5;
  static_assert(kFewestTiled <= kMostFused);
  if (product.tokens < kFewestTiled) return multiply_fused(weight, product);

  const int64_t over = product.tokens % kLanes, left = over <= kLanes / 2 ? over : 0, tiled = product.tokens - left;
  if (!multiply_tiled(weight, {product.out, product.x, product.bias, tiled})) return false;
  return left == 0 || multiply_fused(weight, {product.out + tiled * weight.rows, product.x + tiled * weight.cols,
                                              product.bias, left});
}

}  // namespace qbench::QBENCH_ISA
