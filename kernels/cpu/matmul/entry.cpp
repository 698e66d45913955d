// The kernels that the bindings call.
#include "halves.h"
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {
namespace {

// A piece of the row at a time goes through float32 in the L1 cache, so every decoder serves every precision.
template <HalfLanes narrow(vfloat)>
void decode_halves(const Routines& routines, const Weight& weight, int64_t row, uint16_t* out) {
  constexpr int64_t kPiece = 2 * kSpan;
  alignas(64) float wide[kPiece];
  for (int64_t start = 0; start < weight.cols; start += kPiece, out += kPiece) {
    const int64_t count = min(kPiece, weight.cols - start);
    routines.decode(weight, row, start, count, wide);
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(out + at, narrow(load<vfloat>(wide + at)));
    if (at == count) continue;
    const HalfLanes rest = narrow(load_some(wide + at, count - at));
    __builtin_memcpy(out + at, &rest, 2 * (count - at));
  }
}

}  // namespace

void decode(const Weight& weight, const int64_t* indices, int64_t count, Precision precision, void* out) {
  const Routines& routines = routines_for(weight);
#pragma omp parallel for schedule(static) if (worth_threads(count * weight.cols))
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = indices ? indices[i] : i, at = i * weight.cols;
    if (precision == Precision::float32) {
      routines.decode(weight, row, 0, weight.cols, static_cast<float*>(out) + at);
    } else if (precision == Precision::float16) {
      decode_halves<to_float16>(routines, weight, row, static_cast<uint16_t*>(out) + at);
    } else {
      decode_halves<to_bfloat16>(routines, weight, row, static_cast<uint16_t*>(out) + at);
    }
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
