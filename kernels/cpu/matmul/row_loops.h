// The loops over one row's steps, made once for each decoder.
#pragma once

#include "matmul/routines.h"
#include "matmul/sweep.h"

namespace qbench::QBENCH_ISA {
namespace {

template <class D>
void decode_span(const Weight& weight, int64_t index, int64_t start, int64_t count, float* __restrict out) {
  const Row row(weight, index);
  const vfloat scale = splat(D::row_scale(row));
  D decoder;
  int64_t i = start / D::kStep;
  for (; count >= D::kStep; ++i, count -= D::kStep, out += D::kStep) {
    prefetch_step<D::kBytes>(row, i);
    decoder.open(row, i);
    QBENCH_UNROLL
    for (int v = 0; v < D::kStep / kLanes; ++v) {
      store(out + kLanes * v, D::scale_row(D::from_lane_order(decoder.get(v)), scale));
    }
  }
  if constexpr (D::kRagged) {
    if (count == 0) return;
    typename D::Padding padding;
    decoder.open_part(row, i, count, padding);
    for (int v = 0; kLanes * v < count; ++v) {
      store_some(out + kLanes * v, D::scale_row(decoder.get(v), scale), count - kLanes * v);
    }
  } else if constexpr (D::kPadded) {
    if (count == 0) return;
    decoder.open(row, i);
    for (int v = 0; kLanes * v < count; ++v) {
      store_some(out + kLanes * v, D::from_lane_order(decoder.get(v)), count - kLanes * v);
    }
  }
}

template <class D>
void arrange(const float* x, int64_t cols, vfloat* out, int stride) {
  for (int64_t at = 0; at < cols || at % D::kStep; at += kLanes, out += stride) {
    *out = at < cols ? D::to_lane_order(load_some(x + at, cols - at)) : vfloat{};
  }
}

template <class D, int kRows, int kTokens>
QBENCH_INLINE void accumulate(const D (&decoders)[kRows], const vfloat* x, vfloat (&sums)[kTokens][kRows]) {
  // Nearby vectors share bytes and scales. With 16 registers, those are kept for only one row at a time.
  constexpr int kVectors = D::kStep / kLanes, kRun = kLanes == 16 ? 1 : kVectors < 8 ? kVectors : 8;
  // Four lanes make 64 vectors of a k-quant's block, which unrolled whole take a minute to compile.
#if defined(__AVX2__)
  QBENCH_UNROLL
#else
#pragma GCC unroll 2
#endif
  for (int run = 0; run < kVectors / kRun; ++run) {
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QBENCH_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int v = run * kRun + i;
        const vfloat weights = decoders[r].get(v);
        QBENCH_UNROLL
        for (int t = 0; t < kTokens; ++t) sums[t][r] += weights * x[v * kTokens + t];
      }
    }
  }
}

template <class D, int kTokens, class RowAt>
QBENCH_INLINE void dot_rows(RowAt row, int64_t cols, const vfloat* x, float4* out) {
  // As many rows as leave registers free for decoding.
  constexpr int kRows = kLanes == 16 || kTokens == 1 ? 4 : 2;
  constexpr int kStepVectors = D::kStep / kLanes * kTokens;
  // Sums start again from zero after this many steps, which keeps rounding error from growing with the width.
  constexpr int kSumSteps = 512 * kLanes / D::kStep;
  const int64_t steps = D::kPadded ? ceil_div(cols, D::kStep) : cols / D::kStep;
  float4 folded[kTokens][kDotRows] = {};

  for (int first = 0; first < kDotRows; first += kRows) {
    Row rows[kRows];
    D decoders[kRows];
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = row(first + r);

    int64_t i = 0;
    do {
      vfloat sums[kTokens][kRows] = {};
      for (const int64_t end = min(i + kSumSteps, steps); i < end; ++i) {
        QBENCH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          prefetch_step<D::kBytes>(rows[r], i);
          decoders[r].open(rows[r], i);
        }
        accumulate(decoders, x + i * kStepVectors, sums);
      }
      if constexpr (D::kRagged) {
        if (const int rest = cols % D::kStep; rest && i == steps) {
          typename D::Padding padding[kRows];
          QBENCH_UNROLL
          for (int r = 0; r < kRows; ++r) decoders[r].open_part(rows[r], i, rest, padding[r]);
          accumulate(decoders, x + i * kStepVectors, sums);
        }
      }
      QBENCH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QBENCH_UNROLL
        for (int t = 0; t < kTokens; ++t) folded[t][first + r] += fold(sums[t][r]);
      }
    } while (i < steps);
  }

  float4 scales;
  QBENCH_UNROLL
  for (int r = 0; r < kDotRows; ++r) scales[r] = D::row_scale(row(r));
  QBENCH_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    out[t] = D::scale_row(sum_lanes(folded[t][0], folded[t][1], folded[t][2], folded[t][3]), scales);
  }
}

template <class D, int kTokens>
void dot(const Weight& weight, const Band& band, const vfloat* x) {
  sweep<kTokens>(weight, band, [x, cols = weight.cols](auto row, float4* out) {
    dot_rows<D, kTokens>(row, cols, x, out);
  });
}

template <class D>
constexpr Routines kRoutines = {decode_span<D>, arrange<D>, {dot<D, 1>, dot<D, 2>, dot<D, 4>}};

}  // namespace
}  // namespace qbench::QBENCH_ISA
