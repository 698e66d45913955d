// simd.h's vector types with a single lane, so that a GPU's thread runs the CPU's encoders as one lane would.
// Without nvcc this is plain C++, which is how the tests run the same arithmetic where there is no GPU.
#pragma once

#include <cstdint>
#include <cstring>

// Some compilers target these by default, and the encoders would then call their intrinsics.
#undef __AVX2__
#undef __AVX512F__

#if defined(__CUDACC__)
#pragma nv_diag_suppress 1675  // the encoders' pragmas for GCC
#define QBENCH_DEVICE __device__
#define QBENCH_INLINE __device__ __forceinline__
#else
#define QBENCH_DEVICE
#define QBENCH_INLINE inline
#endif

namespace qbench::QBENCH_ISA {

constexpr int kLanes = 1;

template <class T>
QBENCH_INLINE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <class To, class From>
QBENCH_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(static_cast<void*>(&result), &value, sizeof result);
  return result;
}

using vuint = uint32_t;

// Not a bare int32_t, because a comparison of vectors gives -1 where it holds, and the encoders compute with that.
struct vint {
  int32_t lane;

  vint() = default;
  QBENCH_INLINE vint(int32_t value) : lane(value) {}
  QBENCH_INLINE explicit operator bool() const { return lane != 0; }
  QBENCH_INLINE explicit operator vuint() const { return lane; }
  QBENCH_INLINE int32_t& operator[](int) { return lane; }
  QBENCH_INLINE int32_t operator[](int) const { return lane; }
};

struct vfloat {
  float lane;

  vfloat() = default;
  QBENCH_INLINE vfloat(float value) : lane(value) {}
  QBENCH_INLINE float& operator[](int) { return lane; }
  QBENCH_INLINE float operator[](int) const { return lane; }
};

// Every NaN that a GPU computes is this one. The host follows suit, so that its tests notice where the bits matter.
QBENCH_INLINE float computed(float value) {
#if defined(__CUDACC__)
  return value;
#else
  return value == value ? value : bit_cast<float>(0x7fffffff);
#endif
}

#define QBENCH_ARITHMETIC(Type, op, result)                       \
  QBENCH_INLINE Type operator op(Type a, Type b) { return result; } \
  QBENCH_INLINE Type& operator op##=(Type& a, Type b) { return a = a op b; }
#define QBENCH_FLOAT_OPERATOR(op) QBENCH_ARITHMETIC(vfloat, op, computed(a.lane op b.lane))
#define QBENCH_WRAPPING_OPERATOR(op) QBENCH_ARITHMETIC(vint, op, int32_t(vuint(a) op vuint(b)))
#define QBENCH_COMPARISON(op)                                                        \
  QBENCH_INLINE vint operator op(vint a, vint b) { return a.lane op b.lane ? -1 : 0; } \
  QBENCH_INLINE vint operator op(vfloat a, vfloat b) { return a.lane op b.lane ? -1 : 0; }

QBENCH_FLOAT_OPERATOR(+)
QBENCH_FLOAT_OPERATOR(-)
QBENCH_FLOAT_OPERATOR(*)
QBENCH_FLOAT_OPERATOR(/)
QBENCH_WRAPPING_OPERATOR(+)
QBENCH_WRAPPING_OPERATOR(-)
QBENCH_WRAPPING_OPERATOR(*)
QBENCH_WRAPPING_OPERATOR(&)
QBENCH_WRAPPING_OPERATOR(|)
QBENCH_WRAPPING_OPERATOR(^)
QBENCH_WRAPPING_OPERATOR(<<)
QBENCH_ARITHMETIC(vint, >>, a.lane >> b.lane)
QBENCH_ARITHMETIC(vint, /, a.lane / b.lane)
QBENCH_COMPARISON(<)
QBENCH_COMPARISON(<=)
QBENCH_COMPARISON(>)
QBENCH_COMPARISON(>=)
QBENCH_COMPARISON(==)
QBENCH_COMPARISON(!=)

#undef QBENCH_ARITHMETIC
#undef QBENCH_FLOAT_OPERATOR
#undef QBENCH_WRAPPING_OPERATOR
#undef QBENCH_COMPARISON

QBENCH_INLINE vint operator~(vint v) { return ~v.lane; }
QBENCH_INLINE vfloat operator-(vfloat v) { return -v.lane; }

QBENCH_INLINE vfloat splat(float value) { return value; }
QBENCH_INLINE vint splat(int32_t value) { return value; }

QBENCH_INLINE vfloat to_float(vint v) { return float(v.lane); }

// Out of range, and for NaN, x86 gives the least integer. A GPU's own conversion would saturate, or give 0.
QBENCH_INLINE vint truncate_to_int(vfloat v) { return __builtin_fabsf(v.lane) < 0x1p31f ? int32_t(v.lane) : INT32_MIN; }

}  // namespace qbench::QBENCH_ISA
