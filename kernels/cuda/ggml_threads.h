// What one thread does to encode a GGML type. The blocks themselves are the CPU's, from kernels/cpu/encode.
#pragma once

#define QBENCH_ONE_LANE
#define QBENCH_ISA cuda

#include <new>
#include <type_traits>

#include "encode/affine_k.h"
#include "encode/grid_blocks.h"
#include "encode/one_bit_grids.h"
#include "encode/small_blocks.h"
#include "encode/symmetric_k.h"
#include "encode/ternary.h"
#include "encode/uneven.h"

namespace qbench::cuda {

using namespace encoding;

// In the order of DTYPES in gpu/encoding/ggml.py.
enum class Dtype : int64_t { float32, bfloat16, float16 };

// Field for field, `Job` in gpu/encoding/ggml.py. The weight and the data start at multiples of 16 bytes.
struct Job {
  const void* weight;       // [rows, cols]
  const float* importance;  // [cols], or null
  uint8_t* data;
  unsigned long long* fault;  // 0, or how far from the end the first row lies that met a number out of range
  void* scratch;              // a float for each row, and at least kScratchBytes
  const int8_t* levels;       // only for the IQ4 types
  Lattice lattice;            // only for the IQ1, IQ2 and IQ3 types
  int64_t rows, cols;
  Dtype dtype;
};

constexpr int kScratchBytes = 4096;
static_assert(sizeof(Levels) <= kScratchBytes);

// f16 and bf16, as blocks of one weight.
template <bool Brain>
struct Narrowed : Block<1, 2> {
  static constexpr float kWeightLimit = __builtin_inff();

  QBENCH_INLINE explicit Narrowed(const Source& source) {
    if constexpr (Brain) {
      const vint bits = bits_of(source.x[0]);
      words[0] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      overflow = (words[0] & 0x7f80) == 0x7f80;
    } else {
      put_half(0, source.x[0]);
    }
  }
};

struct UnscaledE4M3 : Block<1, 1> {
  static constexpr float kWeightLimit = __builtin_inff();

  QBENCH_INLINE explicit UnscaledE4M3(const Source& source) { words[0] = small_float<4, 3, 0x7e>(source.x[0]); }
};

// By the names of GGML_BLOCKS in layouts.py.
namespace kinds {
using q2_k = Q2_K;
using q3_k = Q3_K;
using q4_k = SixBitScaledK<4>;
using q5_k = SixBitScaledK<5>;
using q6_k = Q6_K;
using q4_0 = SmallBlock<4, false>;
using q4_1 = SmallBlock<4, true>;
using q5_0 = SmallBlock<5, false>;
using q5_1 = SmallBlock<5, true>;
using q8_0 = Q8_0;
using iq1_s = IQ1_S;
using iq1_m = IQ1_M;
using iq2_xxs = IQ2_XXS;
using iq2_xs = IQ2_XS;
using iq2_s = IQ2_S;
using iq3_xxs = IQ3_XXS;
using iq3_s = IQ3_S;
using iq4_xs = IQ4_XS;
using iq4_nl = IQ4_NL;
using tq1_0 = TQ1_0;
using tq2_0 = TQ2_0;
using ggml_mxfp4 = MXFP4;
using ggml_nvfp4 = NVFP4;
using q1_0 = Q1_0;
using q2_0 = Q2_0;
using f8_e4m3 = UnscaledE4M3;
using f16 = Narrowed<false>;
using bf16 = Narrowed<true>;
}  // namespace kinds

QBENCH_INLINE vfloat widen(uint16_t word, Dtype dtype) {
  if (dtype == Dtype::bfloat16) return from_bits(vint(word) << 16);
  // from_half is for finite numbers only.
  return (word & kHalfInfinity) == kHalfInfinity ? splat(__builtin_inff()) : from_half(word);
}

// x[i] becomes weight `first + i`, in loads of up to 16 bytes.
template <int Count>
QBENCH_INLINE void read(const Job& job, int64_t first, vfloat* x) {
  const auto read_as = [&](auto* values, auto to_lane) {
    using Stored = std::remove_const_t<std::remove_pointer_t<decltype(values)>>;
    constexpr int kEach = Count == 1 ? 1 : 16 / sizeof(Stored);
    struct alignas(kEach * sizeof(Stored)) Run {
      Stored values[kEach];
    };
#pragma GCC unroll 8
    for (int i = 0; i < Count; i += kEach) {
      const Run run = load<Run>(values + first + i);
      for (int k = 0; k < kEach; ++k) x[i + k] = to_lane(run.values[k]);
    }
  };
  if (job.dtype == Dtype::float32) {
    read_as(static_cast<const float*>(job.weight), [](float value) { return splat(value); });
  } else {
    read_as(static_cast<const uint16_t*>(job.weight), [&](uint16_t word) { return widen(word, job.dtype); });
  }
}

// Blocks lie end to end, so their size is all that aligns them.
template <int Bytes>
QBENCH_INLINE void write(uint8_t* out, const vint* words) {
  using Unit = std::conditional_t<Bytes % 4 == 0, uint32_t, std::conditional_t<Bytes % 2 == 0, uint16_t, uint8_t>>;
  for (int at = 0; at < Bytes; at += sizeof(Unit)) {
    *reinterpret_cast<Unit*>(out + at) = Unit(vuint(words[at / 4]) >> (at % 4 * 8));
  }
}

QBENCH_INLINE void report_fault(const Job& job, int64_t row) {
  const unsigned long long from_end = job.rows - row;
#if defined(__CUDACC__)
  atomicMax(job.fault, from_end);
#else
  if (from_end > *job.fault) *job.fault = from_end;
#endif
}

// The first pass, with a thread for each row. It leaves in the scratch what several blocks share.
template <class Type>
QBENCH_INLINE void prepare_row(const Job& job, int64_t row) {
  if (row >= job.rows) return;
  if (row == 0) {
    *job.fault = 0;
    if (job.levels) new (job.scratch) Levels(job.levels);
  }
  if constexpr (Type::kNeedsRowVariance) {
    if (!job.importance) return;
    // The order of this sum decides bytes, so one thread takes the whole row.
    vfloat x[Type::kWeights], squares{};
    for (int64_t column = 0; column < job.cols; column += Type::kWeights) {
      read<Type::kWeights>(job, row * job.cols + column, x);
      squares = add_squares(x, Type::kWeights, squares);
    }
    static_cast<vfloat*>(job.scratch)[row] = squares / float(job.cols);
  }
}

// The second pass, with a thread for each block.
template <class Type>
QBENCH_INLINE void encode_block(const Job& job, int64_t index) {
  constexpr int kWeights = Type::kWeights;
  const int64_t first = index * kWeights;
  if (first >= job.rows * job.cols) return;
  vfloat x[kWeights];
  read<kWeights>(job, first, x);
  vint faults{};
  for (int i = 0; i < kWeights; ++i) faults |= ~(magnitude(x[i]) < Type::kWeightLimit);

  Source source{x, nullptr, kZero, static_cast<const Levels*>(job.scratch)};
  if (job.importance) {
    source.importance = job.importance + first % job.cols;
    if (Type::kNeedsRowVariance) source.row_variance = static_cast<const vfloat*>(job.scratch)[first / job.cols];
  }
  const Type block = [&] {
    if constexpr (std::is_constructible_v<Type, Source>) {
      return Type(source);
    } else {
      return Type(job.lattice, source);
    }
  }();
  write<Type::kBytes>(job.data + index * Type::kBytes, block.words);
  if (faults | block.overflow) report_fault(job, first / job.cols);
}

}  // namespace qbench::cuda
