// The IQ2 and IQ3 encoders' part of the Python module.
#include <nanobind/nanobind.h>

namespace nb = nanobind;

void bind_grid_encoders(nb::module_&) {}
