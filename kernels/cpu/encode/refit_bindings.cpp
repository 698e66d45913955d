// `_core.refit`: checks that the buffers fit the block type, then runs the search without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <optional>

#include "refit.h"

namespace nb = nanobind;

namespace qbench {
namespace {

template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Levels = std::optional<nb::ndarray<const int8_t, nb::shape<16>, nb::c_contig, nb::device::cpu>>;
using TypeArguments = std::tuple<int, int, float, float, float, float, bool, int, int, float>;

constexpr int kFurthestReach = 256;

void refit_blocks(const TypeArguments& arguments, Levels levels, Array<const float, 2> weight,
                  std::optional<Array<const float, 1>> importance, Array<const float, 2> earlier,
                  Array<float, 2> fields, Array<uint8_t, 2> codes, Array<uint8_t, 2> better) {
  const auto type = std::apply([](auto... members) { return RefitType{members...}; }, arguments);
  const auto within = [](float value, float low, float high) { return low <= value && value <= high; };
  if ((type.size != 32 && (type.size != 16 || levels)) || !within(type.count, 1, kMostSubBlocks) ||
      !within(type.lowest, -128, 0) || !within(type.highest, 0, 127) || !within(type.scale_reach, 0, kFurthestReach) ||
      !within(type.depth_reach, 0, kFurthestReach)) {
    throw nb::value_error("no such block type");
  }
  const int64_t rows = weight.shape(0), cols = weight.shape(1), blocks = cols / (type.size * type.count);
  if (cols == 0 || cols % (type.size * type.count)) throw nb::value_error("a row is not a whole number of blocks");
  if (importance && int64_t(importance->size()) != cols) throw nb::value_error("the importance does not fit a row");
  const auto fits = [&](const auto& array, int64_t width) {
    return int64_t(array.shape(0)) == rows && int64_t(array.shape(1)) == width;
  };
  if (!fits(earlier, cols) || !fits(fields, blocks * (2 + 2 * type.count)) || !fits(codes, cols) ||
      !fits(better, blocks)) {
    throw nb::value_error("an array does not fit the weight");
  }
  RefitJob job{type, {}, earlier.data(), fields.data(), {better.data(), blocks}};
  job.input.weight = weight.data();
  job.input.importance = importance ? importance->data() : nullptr;
  job.input.rows = rows;
  job.input.cols = cols;
  job.input.data = {codes.data(), cols};
  job.input.levels = levels ? levels->data() : nullptr;
  nb::gil_scoped_release released;
  QBENCH_DISPATCH(refit)(job);
}

}  // namespace
}  // namespace qbench

void bind_refit(nb::module_& module) {
  using namespace nb::literals;
  // noconvert: a converted array would be a copy, and the caller's would stay unwritten.
  module.def("refit", qbench::refit_blocks, "type"_a, "levels"_a.none(), "weight"_a, "importance"_a.none(),
             "earlier"_a, "fields"_a.noconvert(), "codes"_a.noconvert(), "better"_a.noconvert());
}
