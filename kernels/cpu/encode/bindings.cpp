#include <nanobind/nanobind.h>

void bind_encoders(nanobind::module_&) {}
