// The vector types that kernels are written over: one register of 32-bit lanes, whatever the instruction set.
// Arithmetic, comparisons, `mask ? a : b` and `v[i]` come from the compiler's vector extensions.
#pragma once

#include <cstdint>

#if defined(QBENCH_ONE_LANE)
#include "one_lane.h"  // in kernels/cuda
#else

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands of its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define QBENCH_INLINE inline __attribute__((always_inline))
// Marks the rest of what kernels/cuda also compiles for a GPU.
#define QBENCH_DEVICE

namespace qbench::QBENCH_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using vfloat = float __attribute__((vector_size(4 * kLanes)));
using vint = int32_t __attribute__((vector_size(4 * kLanes)));
using vuint = uint32_t __attribute__((vector_size(4 * kLanes)));

// Reads a scalar or a vector from any address.
template <class T>
QBENCH_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QBENCH_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
QBENCH_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// Subtracting zero keeps the sign of -0, which adding it would lose.
QBENCH_INLINE vfloat splat(float value) { return value - vfloat{}; }
QBENCH_INLINE vint splat(int32_t value) { return value - vint{}; }

QBENCH_INLINE vfloat to_float(vint v) { return __builtin_convertvector(v, vfloat); }
QBENCH_INLINE vint truncate_to_int(vfloat v) { return __builtin_convertvector(v, vint); }

}  // namespace qbench::QBENCH_ISA

#endif
