#include <nanobind/nanobind.h>

void bind_matmul(nanobind::module_&) {}
