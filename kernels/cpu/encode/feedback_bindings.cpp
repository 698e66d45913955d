// `_core.round_strip`: checks that the buffers fit each other, then rounds without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <vector>

#include "feedback.h"

namespace nb = nanobind;

namespace qbench {
namespace {

template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Matrix = Array<const float, 2>;
using Scales = Array<const float, 3>;
using Table = nb::ndarray<const float, nb::shape<kTableLevels>, nb::c_contig, nb::device::cpu>;

void round_checked(std::tuple<float, float, float, float> range, std::optional<Table> table, Matrix targets,
                   Scales steps, Scales drops, Matrix across, Array<const float, 1> pivots, std::optional<Matrix> down,
                   Array<float, 2> levels, Array<int64_t, 1> chosen) {
  const int64_t rows = targets.shape(0), size = targets.shape(1), candidates = steps.shape(2);
  const bool by_column = steps.shape(1) != 1;
  const int64_t band = down ? down->shape(1) : 1;
  if (size < 1 || size > kWidestStrip || candidates < 1 || (by_column && candidates > 1) || band < 1) {
    throw nb::value_error("no such strip");
  }
  const auto fits = [](const auto& array, int64_t height, int64_t width) {
    return int64_t(array.shape(0)) == height && int64_t(array.shape(1)) == width;
  };
  if (!fits(steps, rows, by_column ? size : 1) || !fits(drops, rows, steps.shape(1)) ||
      int64_t(drops.shape(2)) != candidates || !fits(across, size, size) ||
      int64_t(pivots.size()) != size || (down && !fits(*down, rows, band)) || !fits(levels, rows, size) ||
      int64_t(chosen.size()) != rows) {
    throw nb::value_error("an array does not fit the targets");
  }
  const int64_t stride = (size + kErrorAlignment - 1) / kErrorAlignment * kErrorAlignment;
  std::vector<float> errors(rows * stride);
  const auto [lowest, highest, least_gap, relative_gap] = range;
  const FeedbackJob job{rows, size, candidates, band, stride, by_column, lowest, highest, least_gap, relative_gap,
                        table ? table->data() : nullptr, targets.data(), steps.data(), drops.data(), across.data(),
                        pivots.data(), down ? down->data() : nullptr, errors.data(), levels.data(), chosen.data()};
  nb::gil_scoped_release released;
  QBENCH_DISPATCH(round_strip)(job);
}

}  // namespace
}  // namespace qbench

void bind_feedback(nb::module_& module) {
  using namespace nb::literals;
  // noconvert: a converted array would be a copy, and the caller's would stay unwritten.
  module.def("round_strip", qbench::round_checked, "range"_a, "table"_a.none(), "targets"_a, "steps"_a, "drops"_a,
             "across"_a, "pivots"_a, "down"_a.none(), "levels"_a.noconvert(), "chosen"_a.noconvert());
}
