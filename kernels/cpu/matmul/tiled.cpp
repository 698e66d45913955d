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
constexpr int64_t kUnitRows = 48, kBandUnits = 4, kBandRows = kBandUnits * kUnitRows;

// sums[v][row] (+)= weights[row] . x, where x is [depth][kVectors] and sums is [kVectors][kBandRows].
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_panel(const float (*weights)[kSpan], const vfloat* x, int64_t depth,
                                              bool first_span, vfloat* sums) {
  // Starting each span from zero keeps rounding error from growing with the width.
  vfloat partial[kVectors][kRows] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QBENCH_UNROLL
      for (int v = 0; v < kVectors; ++v) partial[v][r] += weights[r][k] * x[k * kVectors + v];
    }
  }
  QBENCH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      vfloat& sum = sums[v * kBandRows + r];
      sum = first_span ? partial[v][r] : sum + partial[v][r];
    }
  }
}

// x holds one span of the tokens as panels: [depth][2] for each pair of vectors, then [depth][1] for an odd one.
void multiply_tile(const float (*tile)[kSpan], const vfloat* x, int64_t depth, int64_t vectors, bool first_span,
                   vfloat* sums) {
  // Two vectors of sums for each row fill three quarters of the registers.
  constexpr int kRows = kLanes == 16 ? 12 : 6;
  int64_t v = 0;
  for (; v + 2 <= vectors; v += 2) {
    for (int r = 0; r < kTileRows; r += kRows) {
      multiply_panel<kRows, 2>(tile + r, x + v * depth, depth, first_span, sums + v * kBandRows + r);
    }
  }
  if (v < vectors) multiply_panel<kTileRows, 1>(tile, x + v * depth, depth, first_span, sums + v * kBandRows);
}

// One pass: at most kPassTokens tokens against all the weights.
struct Pass {
  const Weight& weight;
  const Product product;
  const int64_t vectors;  // of tokens
  vfloat* const panels;   // [spans][vectors * depth]

  // One span of one vector of tokens. Lanes past the last token repeat it, and their results are dropped.
  void transpose_in(int64_t start, int64_t v) const {
    const int64_t depth = min(kSpan, weight.cols - start), width = min(2, vectors - (v & ~1));
    // Rows a power of two apart share a cache set, so each is read in one run before its parts are picked out.
    alignas(64) float staged[kLanes][kSpan + kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const float* token = product.x + min(v * kLanes + i, product.tokens - 1) * weight.cols + start;
      for (int64_t k = 0; k < depth; k += kLanes) store(staged[i] + k, load_some(token + k, depth - k));
    }
    vfloat* panel = panels + start * vectors + (v & ~1) * depth + (v & 1);
    for (int64_t k = 0; k < depth; k += kLanes) {
      vfloat square[kLanes];
      QBENCH_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<vfloat>(staged[i] + k);
      transpose(square);
      QBENCH_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < depth) panel[(k + i) * width] = square[i];
      }
    }
  }

  // Fills sums [vectors][kBandRows]. Rows past the last repeat it, and their results are dropped.
  void multiply_band(int64_t first, int64_t rows, vfloat* sums) const {
    const Routines& routines = routines_for(weight);
    alignas(64) float tile[kTileRows][kSpan];
    for (int64_t start = 0; start < weight.cols; start += kSpan) {
      const int64_t depth = min(kSpan, weight.cols - start);
      for (int64_t top = 0; top < ceil_div(rows, kLanes) * kLanes; top += kTileRows) {
        for (int r = 0; r < kTileRows; ++r) {
          routines.decode(weight, first + min(top + r, rows - 1), start, depth, tile[r]);
        }
        multiply_tile(tile, panels + start * vectors, depth, vectors, start == 0, sums + top);
      }
    }
  }

  // One band's results for one vector of tokens, from its sums [kBandRows].
  void transpose_out(int64_t first, int64_t rows, int64_t v, vfloat* sums) const {
    for (int64_t top = 0; top < rows; top += kLanes) {
      vfloat square[kLanes];
      QBENCH_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = sums[top + i];
      transpose(square);
      const vfloat bias = product.bias ? load_some(product.bias + first + top, rows - top) : vfloat{};
      QBENCH_UNROLL
      for (int i = 0; i < kLanes; ++i) sums[top + i] = square[i] + bias;
    }
    for (int64_t i = 0; i < min(kLanes, product.tokens - v * kLanes); ++i) {
      float* out = product.out + (v * kLanes + i) * weight.rows + first;
      for (int64_t top = 0; top < rows; top += kLanes) store_some(out + top, sums[top + i], rows - top);
    }
  }
};

// If `shared`, every thread calls this with the same pass, and they divide its rows.
void run_pass(const Pass& pass, vfloat* sums, bool shared) {
  const int64_t team = shared ? team_size() : 1, spans = ceil_div(pass.weight.cols, kSpan);
  const int64_t units = ceil_div(pass.weight.rows, kUnitRows);
  const int64_t bands = min(units, ceil_div(units, kBandUnits * team) * team);

  const auto take_in = [&](int64_t i) { pass.transpose_in(i % spans * kSpan, i / spans); };
  const auto take_band = [&](int64_t band) {
    const int64_t first = units * band / bands * kUnitRows;
    const int64_t rows = min(units * (band + 1) / bands * kUnitRows, pass.weight.rows) - first;
    pass.multiply_band(first, rows, sums);
    for (int64_t v = 0; v < pass.vectors; ++v) pass.transpose_out(first, rows, v, sums + v * kBandRows);
  };

  if (shared) {
#pragma omp for schedule(static)
    for (int64_t i = 0; i < pass.vectors * spans; ++i) take_in(i);
#pragma omp for schedule(dynamic)
    for (int64_t band = 0; band < bands; ++band) take_band(band);
  } else {
    for (int64_t i = 0; i < pass.vectors * spans; ++i) take_in(i);
    for (int64_t band = 0; band < bands; ++band) take_band(band);
  }
}

}  // namespace

bool multiply_tiled(const Weight& weight, const Product& product) {
  // Given enough tokens, each thread takes whole passes: none waits for another, or reads what another wrote.
  const int64_t threads = max_threads();
  const bool shared = product.tokens < threads * kPassTokens / 2;
  const int64_t teams = shared ? 1 : threads;

  // Passes of equal size, as a short last one would pay for a whole decode.
  const int64_t pass_vectors = ceil_div(product.tokens, ceil_div(product.tokens, kPassTokens * teams) * teams * kLanes);
  const int64_t pass_tokens = pass_vectors * kLanes, passes = ceil_div(product.tokens, pass_tokens);
  const Scratch panels(teams * pass_vectors * weight.cols), all_sums(threads * pass_vectors * kBandRows);
  if (!panels.vectors || !all_sums.vectors) return false;

#pragma omp parallel if (worth_threads(weight.rows * weight.cols, product.tokens))
  {
    vfloat* own_panels = panels.vectors + (shared ? 0 : thread_index() * pass_vectors * weight.cols);
    vfloat* sums = all_sums.vectors + thread_index() * pass_vectors * kBandRows;
    const auto take_pass = [&](int64_t i) {
      const int64_t done = i * pass_tokens, tokens = min(pass_tokens, product.tokens - done);
      const Product part{product.out + done * weight.rows, product.x + done * weight.cols, product.bias, tokens};
      run_pass({weight, part, ceil_div(tokens, kLanes), own_panels}, sums, shared);
    };

    if (shared) {
      for (int64_t i = 0; i < passes; ++i) take_pass(i);
    } else {
#pragma omp for schedule(dynamic) nowait
      for (int64_t i = 0; i < passes; ++i) take_pass(i);
    }
  }
  return true;
}

}  // namespace qbench::QBENCH_ISA
