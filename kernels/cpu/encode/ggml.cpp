// Runs GGML's block types over a weight.
#include "affine_k.h"
#include "small_blocks.h"
#include "symmetric_k.h"
#include "ternary.h"
#include "tiles.h"
#include "uneven.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

template <class Type>
bool encode_blocks(const EncodeJob& job, const Levels* levels = nullptr) {
  constexpr int kWeights = Type::kWeights;
  constexpr float kWeightLimit = Type::kWeightLimit;
  const bool whole_rows = Type::kNeedsRowVariance && job.importance;
  return for_each_tile(job, whole_rows ? job.cols : kWeights, [&](Tile& tile, int64_t begin, int64_t end) {
    vfloat x[kWeights], squares{};
    for (int64_t column = 0; whole_rows && column < job.cols; column += kWeights) {
      tile.read(column, kWeights, x, kWeightLimit);
      squares = add_squares(x, kWeights, squares);
    }
    const vfloat row_variance = squares / float(job.cols);
    for (int64_t column = begin; column < end; column += kWeights) {
      tile.read(column, kWeights, x, kWeightLimit);
      const Type block(Source{x, job.importance ? job.importance + column : nullptr, row_variance, levels});
      tile.write(job.data, column / kWeights * Type::kBytes, block.words, Type::kBytes);
      tile.faults |= block.overflow;
    }
  });
}

template <class Type>
bool encode_on_levels(const EncodeJob& job) {
  const Levels levels(job.levels);
  return encode_blocks<Type>(job, &levels);
}

}  // namespace

bool encode_q2_k(const EncodeJob& job) { return encode_blocks<Q2_K>(job); }
bool encode_q3_k(const EncodeJob& job) { return encode_blocks<Q3_K>(job); }
bool encode_q4_k(const EncodeJob& job) { return encode_blocks<SixBitScaledK<4>>(job); }
bool encode_q5_k(const EncodeJob& job) { return encode_blocks<SixBitScaledK<5>>(job); }
bool encode_q6_k(const EncodeJob& job) { return encode_blocks<Q6_K>(job); }
bool encode_q4_0(const EncodeJob& job) { return encode_blocks<SmallBlock<4, false>>(job); }
bool encode_q4_1(const EncodeJob& job) { return encode_blocks<SmallBlock<4, true>>(job); }
bool encode_q5_0(const EncodeJob& job) { return encode_blocks<SmallBlock<5, false>>(job); }
bool encode_q5_1(const EncodeJob& job) { return encode_blocks<SmallBlock<5, true>>(job); }
bool encode_q8_0(const EncodeJob& job) { return encode_blocks<Q8_0>(job); }
bool encode_iq4_nl(const EncodeJob& job) { return encode_on_levels<IQ4_NL>(job); }
bool encode_iq4_xs(const EncodeJob& job) { return encode_on_levels<IQ4_XS>(job); }
bool encode_tq1_0(const EncodeJob& job) { return encode_blocks<TQ1_0>(job); }
bool encode_tq2_0(const EncodeJob& job) { return encode_blocks<TQ2_0>(job); }
bool encode_q1_0(const EncodeJob& job) { return encode_blocks<Q1_0>(job); }
bool encode_q2_0(const EncodeJob& job) { return encode_blocks<Q2_0>(job); }
bool encode_ggml_nvfp4(const EncodeJob& job) { return encode_blocks<NVFP4>(job); }
bool encode_ggml_mxfp4(const EncodeJob& job) { return encode_blocks<MXFP4>(job); }

}  // namespace qbench::QBENCH_ISA
