// Run-time choice among the instruction sets that each kernel source is compiled for.
//
// A kernel source puts everything in `namespace qbench::QBENCH_ISA`, so its three builds share no symbol. It calls
// no inline function or template from outside that namespace (std::min, std::vector...): the linker keeps one copy
// of those, and an AVX copy would crash an older CPU.
//
//   header:    namespace qbench { QBENCH_DECLARE(void scale(float* x, int64_t n)) }
//   source:    namespace qbench::QBENCH_ISA { void scale(float* x, int64_t n) { ... } }
//   bindings:  QBENCH_DISPATCH(scale)(x, n);
#pragma once

namespace qbench {

enum class Isa { baseline, avx2, avx512 };

Isa active_isa();

}  // namespace qbench

#define QBENCH_DECLARE(...)            \
  namespace baseline { __VA_ARGS__; }  \
  namespace avx2 { __VA_ARGS__; }      \
  namespace avx512 { __VA_ARGS__; }

#if defined(__x86_64__)
#define QBENCH_DISPATCH(name)                                                 \
  (::qbench::active_isa() == ::qbench::Isa::avx512 ? ::qbench::avx512::name   \
   : ::qbench::active_isa() == ::qbench::Isa::avx2 ? ::qbench::avx2::name     \
                                                   : ::qbench::baseline::name)
#else
#define QBENCH_DISPATCH(name) (::qbench::baseline::name)
#endif
