// Large batches: decode a small tile of weights, and multiply it by many tokens while it is in the L1 cache.
//
// Lanes hold tokens and weights are broadcast, so a tile is used just as it was decoded. The activations are
// transposed on the way in and the results on the way out, which costs little beside the products between.
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {
namespace {

constexpr int kTileRows = 12;
// Tokens in one pass over the weights: enough to hide the decoding, and few enough that a span of them stays in L2.
constexpr int64_t kPassTokens = 256;
// A thread takes a band of rows at a time. A band is made of units, each whole tiles and whole vectors.
constexpr int64_t kUnitRows = 48, kBandUnits = 4;

using Tile = float[kTileRows][kSpan];

// sums[row * stride + v] (+)= weights[row] . x, where x is [depth][kVectors].
template <int kRows, int kVectors>
QBENCH_INLINE void multiply_panel(const float (*weights)[kSpan], const vfloat* x, int64_t depth, bool first_span,
                                  vfloat* sums, int64_t stride) {
  // Starting each span from zero keeps rounding error from growing with the width.
  vfloat partial[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) partial[r][v] += weights[r][k] * x[k * kVectors + v];
    }
  }
  QBENCH_UNROLL
  for (int r = 0; r < kRows; ++r) {
    QBENCH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r * stride + v] = first_span ? partial[r][v] : sums[r * stride + v] + partial[r][v];
    }
  }
}

// x holds one span of the tokens as panels: [depth][2] for each pair of vectors, then [depth][1] for an odd one.
__attribute__((noinline)) void multiply_tile(const Tile& tile, const vfloat* x, int64_t depth, int64_t vectors,
                                             bool first_span, vfloat* sums) {
  // Two vectors of sums for each row fill three quarters of the registers.
  constexpr int kRows = kLanes == 16 ? 12 : 6;
  int64_t v = 0;
  for (; v + 2 <= vectors; v += 2) {
    for (int r = 0; r < kTileRows; r += kRows) {
      multiply_panel<kRows, 2>(tile + r, x + v * depth, depth, first_span, sums + r * vectors + v, vectors);
    }
  }
  if (v < vectors) multiply_panel<kTileRows, 1>(tile, x + v * depth, depth, first_span, sums + v, vectors);
}

// One pass: at most kPassTokens tokens against all the weights.
struct Pass {
  const Weight& weight;
  const Product product;
  const int64_t vectors;  // of tokens
  vfloat* const panels;   // [spans][vectors * depth]

  void transpose_in(int64_t start, int64_t v) const {
    const int64_t depth = min(kSpan, weight.cols - start), width = min(2, vectors - (v & ~1));
    vfloat* panel = panels + start * vectors + (v & ~1) * depth + (v & 1);
    for (int64_t k = 0; k < depth; k += kLanes) {
      vfloat square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t token = v * kLanes + i;
        square[i] = token < product.tokens ? load_some(product.x + token * weight.cols + start + k, depth - k) : vfloat{};
      }
      transpose(square);
      for (int i = 0; i < min(kLanes, depth - k); ++i) panel[(k + i) * width] = square[i];
    }
  }

  // sums: [rows][vectors]
  void multiply_band(int64_t first, int64_t rows, vfloat* sums) const {
    const Routines& routines = routines_for(weight);
    alignas(64) Tile tile;
    for (int64_t start = 0; start < weight.cols; start += kSpan) {
      const int64_t depth = min(kSpan, weight.cols - start);
      for (int64_t top = 0; top < rows; top += kTileRows) {
        for (int r = 0; r < kTileRows; ++r) routines.decode(weight, first + min(top + r, rows - 1), start, depth, tile[r]);
        multiply_tile(tile, panels + start * vectors, depth, vectors, start == 0, sums + top * vectors);
      }
    }
  }

  void transpose_out(int64_t first, int64_t rows, const vfloat* sums) const {
    for (int64_t v = 0; v < vectors; ++v) {
      for (int64_t top = 0; top < rows; top += kLanes) {
        vfloat square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = sums[min(top + i, rows - 1) * vectors + v];
        transpose(square);
        const vfloat bias = product.bias ? load_some(product.bias + first + top, rows - top) : vfloat{};
        for (int i = 0; i < min(kLanes, product.tokens - v * kLanes); ++i) {
          store_some(product.out + (v * kLanes + i) * weight.rows + first + top, square[i] + bias, rows - top);
        }
      }
    }
  }
};

}  // namespace

bool multiply_tiled(const Weight& weight, const Product& product) {
  // Passes of equal size, as a short last one would pay for a whole decode.
  const int64_t pass_vectors = ceil_div(product.tokens, ceil_div(product.tokens, kPassTokens) * kLanes);
  const int64_t panel_vectors = pass_vectors * weight.cols, sum_vectors = pass_vectors * kBandUnits * kUnitRows;
  const Scratch scratch(panel_vectors + max_threads() * sum_vectors);
  if (!scratch.vectors) return false;

#pragma omp parallel if (worth_threads(weight.rows * weight.cols, product.tokens))
  {
    vfloat* sums = scratch.vectors + panel_vectors + thread_index() * sum_vectors;
    const int64_t units = ceil_div(weight.rows, kUnitRows), spans = ceil_div(weight.cols, kSpan);
    const int64_t bands = min(units, ceil_div(units, kBandUnits * team_size()) * team_size());

    for (int64_t done = 0; done < product.tokens; done += pass_vectors * kLanes) {
      const int64_t tokens = min(pass_vectors * kLanes, product.tokens - done);
      const Product part{product.out + done * weight.rows, product.x + done * weight.cols, product.bias, tokens};
      const Pass pass{weight, part, ceil_div(tokens, kLanes), scratch.vectors};

#pragma omp for schedule(static)
      for (int64_t i = 0; i < pass.vectors * spans; ++i) pass.transpose_in(i % spans * kSpan, i / spans);

#pragma omp for schedule(dynamic)
      for (int64_t band = 0; band < bands; ++band) {
        const int64_t first = units * band / bands * kUnitRows;
        const int64_t rows = min(units * (band + 1) / bands * kUnitRows, weight.rows) - first;
        pass.multiply_band(first, rows, sums);
        pass.transpose_out(first, rows, sums);
      }
    }
  }
  return true;
}

}  // namespace qbench::QBENCH_ISA
