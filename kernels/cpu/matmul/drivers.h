// The two ways to multiply, and what they share.
#pragma once

#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "matmul/routines.h"

namespace qbench::QBENCH_ISA {

// The most tokens that `multiply_fused` takes.
constexpr int64_t kMostFused = 16;

// Both return false if there was no memory for their scratch space.
bool multiply_fused(const Weight& weight, const Product& product);
bool multiply_tiled(const Weight& weight, const Product& product);

// Below this, waking the other threads takes longer than the work.
QBENCH_INLINE bool worth_threads(int64_t weights, int64_t tokens = 1) { return weights >= (1 << 16) / tokens; }

#ifdef _OPENMP
QBENCH_INLINE int max_threads() { return omp_get_max_threads(); }
QBENCH_INLINE int team_size() { return omp_get_num_threads(); }
QBENCH_INLINE int thread_index() { return omp_get_thread_num(); }
#else
QBENCH_INLINE int max_threads() { return 1; }
QBENCH_INLINE int team_size() { return 1; }
QBENCH_INLINE int thread_index() { return 0; }
#endif

// Uninitialized vectors on a cache line's boundary, or null.
struct Scratch {
  vfloat* const vectors;

  explicit Scratch(int64_t count)
      : vectors(static_cast<vfloat*>(aligned_alloc(64, (count / (16 / kLanes) + 1) * 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(vectors); }
};

}  // namespace qbench::QBENCH_ISA
