// `_core.encode_grid`: checks that the buffers and the lattice fit the type, then runs its encoder without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>
#include <string>

#include "grids.h"

namespace nb = nanobind;

namespace qbench {
namespace {

template <class T, class Shape>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;
using Lists = Array<const int32_t, nb::shape<-1, 2>>;
using Candidates = Array<const int32_t, nb::ndim<1>>;

struct GridType {
  GridEncoder* encode;
  int64_t block_bytes;
  size_t lattice_points;
};

GridType find_type(const std::string& kind) {
  constexpr size_t kTwoBit = 81 * 81, kThreeBit = 64 * 64;  // 3^8 and 8^4
  if (kind == "iq1_s") return {QBENCH_DISPATCH(encode_iq1_s), 50, kTwoBit};
  if (kind == "iq1_m") return {QBENCH_DISPATCH(encode_iq1_m), 56, kTwoBit};
  if (kind == "iq2_xxs") return {QBENCH_DISPATCH(encode_iq2_xxs), 66, kTwoBit};
  if (kind == "iq2_xs") return {QBENCH_DISPATCH(encode_iq2_xs), 74, kTwoBit};
  if (kind == "iq2_s") return {QBENCH_DISPATCH(encode_iq2_s), 82, kTwoBit};
  if (kind == "iq3_xxs") return {QBENCH_DISPATCH(encode_iq3_xxs), 98, kThreeBit};
  if (kind == "iq3_s") return {QBENCH_DISPATCH(encode_iq3_s), 110, kThreeBit};
  throw nb::value_error(("no grid encoder for " + kind).c_str());
}

Lattice checked_lattice(const Lists& lists, const Candidates& candidates, size_t points) {
  const Lattice lattice{reinterpret_cast<const Lattice::List*>(lists.data()), candidates.data()};
  const int64_t size = candidates.size();
  bool sound = lists.shape(0) == points && size % Lattice::kPadding == 0;
  for (size_t i = 0; sound && i < points; ++i) {
    const auto [start, count] = lattice.lists[i];
    sound = start >= 0 && start % Lattice::kPadding == 0 && count > 0 && count <= size - start;
  }
  if (!sound) throw nb::value_error("the lattice does not fit the type");
  return lattice;
}

bool encode_grid(const std::string& kind, Lists lists, Candidates candidates, Array<const float, nb::ndim<2>> weight,
                 std::optional<Array<const float, nb::ndim<1>>> importance, Array<uint8_t, nb::ndim<2>> data) {
  const GridType type = find_type(kind);
  const Lattice lattice = checked_lattice(lists, candidates, type.lattice_points);
  EncodeJob job{};
  job.weight = weight.data();
  job.importance = importance ? importance->data() : nullptr;
  job.rows = weight.shape(0);
  job.cols = weight.shape(1);
  job.data = {data.data(), job.cols / 256 * type.block_bytes};
  if (job.cols == 0 || job.cols % 256) throw nb::value_error("a row is not a whole number of blocks");
  if (importance && int64_t(importance->size()) != job.cols) throw nb::value_error("the importance does not fit a row");
  if (int64_t(data.shape(0)) != job.rows || int64_t(data.shape(1)) != job.data.row_bytes) {
    throw nb::value_error("the plane does not fit the weight");
  }
  nb::gil_scoped_release released;
  return type.encode(job, lattice);
}

}  // namespace
}  // namespace qbench

void bind_grid_encoders(nb::module_& module) {
  // noconvert: a converted plane would be a copy, and the caller's would stay unwritten.
  module.def("encode_grid", qbench::encode_grid, nb::arg("kind"), nb::arg("lists"), nb::arg("candidates"),
             nb::arg("weight"), nb::arg("importance").none(), nb::arg("data").noconvert());
}
