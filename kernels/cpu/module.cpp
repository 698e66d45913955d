// The Python module: the choice of instruction set, and each part's bindings.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#include "isa.h"

namespace nb = nanobind;

void bind_encoders(nb::module_& module);
void bind_point_rounding(nb::module_& module);
void bind_grid_encoders(nb::module_& module);
void bind_refit(nb::module_& module);
void bind_feedback(nb::module_& module);
void bind_matmul(nb::module_& module);

namespace qbench {
namespace {

std::atomic<Isa> active{Isa::baseline};

// In the order of `Isa`.
std::vector<std::string> supported_isas() {
  std::vector<std::string> names{"baseline"};
#if defined(__x86_64__)
  // Clang before 19 cannot ask for F16C by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

void set_isa(const std::string& name) {
  const auto names = supported_isas();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) {
      active = static_cast<Isa>(i);
      return;
    }
  }
  throw nb::value_error(("this CPU does not run the instruction set " + name).c_str());
}

int max_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// OpenMP keeps this for each calling thread.
void set_threads([[maybe_unused]] int count) {
#ifdef _OPENMP
  omp_set_num_threads(count);
#endif
}

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

}  // namespace qbench

NB_MODULE(_core, module) {
  // A model that is alive at exit still holds its weights, and nanobind would list each on stderr.
  nanobind::set_leak_warnings(false);
  using namespace qbench;
  module.def("supported_isas", supported_isas);
  module.def("active_isa", [] { return supported_isas()[static_cast<size_t>(active_isa())]; });
  module.def("set_isa", set_isa, nb::arg("name"));
  module.def("max_threads", max_threads);
  module.def("set_threads", set_threads, nb::arg("count"));
  bind_matmul(module);
  bind_feedback(module);
  bind_encoders(module);
  bind_point_rounding(module);
  bind_grid_encoders(module);
  bind_refit(module);
}
