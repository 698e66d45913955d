// Small batches: weights go from packed bytes through registers into dot products, and are never stored.
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {
namespace {

// Tokens that one call of a `Dot` takes.
struct Group {
  Dot dot;
  const vfloat* x;
  int64_t first, count;
};

// Returns how many groups the tokens make.
int arrange_tokens(const Weight& weight, const Product& product, vfloat* out, int64_t token_vectors, Group* groups) {
  const Routines& routines = routines_for(weight);
  const auto token = [&](int64_t t) { return product.x + min(t, product.tokens - 1) * weight.cols; };
  // Integers take one token at a time, so floats overtake them once they can share a decode among more than two.
  const IntegerRoutines* integer = product.tokens <= 2 ? integer_routines_for(weight) : nullptr;
  const int64_t most = integer ? 1 : 4;

  int made = 0;
  for (int64_t first = 0; first < product.tokens; first += most) {
    const int64_t count = min(most, product.tokens - first);
    vfloat* x = out + first * token_vectors;
    if (integer && integer->arrange(token(first), weight.cols, x)) {
      groups[made++] = {integer->dot, x, first, count};
      continue;
    }
    // There is room for one, two or four tokens.
    const int log_room = min(count - 1, 2);
    for (int t = 0; t < 1 << log_room; ++t) routines.arrange(token(first + t), weight.cols, x + t, 1 << log_room);
    groups[made++] = {routines.dot[log_room], x, first, count};
  }
  return made;
}

void multiply_rows(const Weight& weight, const Product& product, int64_t begin, int64_t end, const Group* groups,
                   int count) {
  // The rows taken together lie far apart, so that each reads one long stream, which prefetches well.
  const int64_t apart = ceil_div(end - begin, kDotRows);
  // A band is short enough that later groups find its bytes in the cache.
  const int64_t length = count == 1 ? apart : ceil_div(1024, weight.data.row_bytes);
  for (int64_t top = begin; top < begin + apart; top += length) {
    for (const Group* group = groups; group < groups + count; ++group) {
      float* out = product.out + group->first * weight.rows;
      const Band band{top, min(top + length, begin + apart), apart, end - 1, group->count, out, product.bias};
      group->dot(weight, band, group->x);
    }
  }
}

}  // namespace

bool multiply_fused(const Weight& weight, const Product& product) {
  const int64_t token_vectors = ceil_div(weight.cols, kSpan) * (kSpan / kLanes);
  int64_t taken = 0;
  bool failed = false;

#pragma omp parallel if (worth_threads(weight.rows * weight.cols, product.tokens))
  {
    // Each thread arranges its own copy, so that none waits for another, or reads what another wrote.
    const Scratch arranged(ceil_div(product.tokens, 4) * 4 * token_vectors);
    if (arranged.vectors) {
      Group groups[kMostFused / 4];
      const int count = arrange_tokens(weight, product, arranged.vectors, token_vectors, groups);
      // Shares of a few megabytes are long streams, and still let a fast core take over from a slow one.
      const int64_t team = team_size(), shares = team * ceil_div(weight.rows * weight.data.row_bytes, team << 21);
      for (int64_t i = thread_index(); i < shares; i = team + __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) {
        multiply_rows(weight, product, weight.rows * i / shares, weight.rows * (i + 1) / shares, groups, count);
      }
    } else {
      __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
    }
  }
  return !failed;
}

}  // namespace qbench::QBENCH_ISA
