// `_core.round_to_points`: checks that the buffers fit the codebook, then rounds without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <numeric>

#include "point_rounding.h"

namespace nb = nanobind;

namespace qbench {
namespace {

template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using TypeArguments = std::tuple<int, int, int>;

void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

// `digits` [points, width] numbers each weight's level.
PairedPoints paired(const Array<const uint8_t, 2>& digits, const Array<const float, 1>& levels) {
  const int64_t count = digits.shape(0), width = digits.shape(1), base = levels.size();
  require(count <= PairedPoints::kMostPoints && ((width == 8 && base == 3) || (width == 4 && base == 8)),
          "no such codebook");
  PairedPoints book{};
  book.width = width;
  std::copy_n(levels.data(), base, book.levels);
  uint8_t halves[2 * PairedPoints::kMostPoints]{};
  for (int64_t half = 0; half < 2 * count; ++half) {
    for (int i = width / 2 - 1; i >= 0; --i) {
      const uint8_t digit = digits.data()[half * width / 2 + i];
      require(digit < base, "the codebook names a level that it lacks");
      halves[half] = halves[half] * base + digit;
    }
  }
  for (int point = 0; point < count; ++point) ++book.starts[halves[2 * point]];
  std::partial_sum(book.starts, std::end(book.starts), book.starts);
  for (int point = 0; point < count; ++point) {
    const int first = halves[2 * point], second = halves[2 * point + 1];
    book.seconds[--book.starts[first]] = second;
    book.indices[first * PairedPoints::kMostHalves + second] = point;
  }
  return book;
}

void round_columns(const TypeArguments& type, Array<const uint8_t, 2> digits, Array<const float, 1> levels,
                   Array<const float, 2> targets, Array<const float, 2> feedback, Array<const float, 1> pivots,
                   Array<const float, 2> units, Array<float, 2> errors, Array<int32_t, 2> scales,
                   Array<int32_t, 2> codes) {
  const auto [signs, size, top_scale] = type;
  const PairedPoints book = paired(digits, levels);
  require(signs >= 0 && signs <= int(book.width == 8 ? Signs::shift_of_sub_block : Signs::even) &&
              (size == 16 || size == PointJob::kLargestSubBlock) && top_scale >= 0 && top_scale < 16,
          "no such codebook type");
  const int64_t columns = targets.shape(0), rows = targets.shape(1);
  require(columns % size == 0 && columns <= PointJob::kMostColumns, "the columns are not a few whole sub-blocks");
  const auto fits = [](const auto& array, int64_t height, int64_t width) {
    return int64_t(array.shape(0)) == height && int64_t(array.shape(1)) == width;
  };
  require(fits(feedback, columns, columns) && int64_t(pivots.size()) == columns && fits(errors, columns, rows) &&
              fits(units, columns / size, rows) && fits(scales, columns / size, rows) &&
              fits(codes, columns / book.width, rows),
          "an array does not fit the targets");
  const PointJob job{&book, Signs(signs), size, top_scale, columns, rows, targets.data(),
                     feedback.data(), pivots.data(), units.data(), errors.data(), scales.data(), codes.data()};
  nb::gil_scoped_release released;
  QBENCH_DISPATCH(round_to_points)(job);
}

}  // namespace
}  // namespace qbench

void bind_point_rounding(nb::module_& module) {
  using namespace nb::literals;
  // noconvert: a converted array would be a copy, and the caller's would stay unwritten.
  module.def("round_to_points", qbench::round_columns, "type"_a, "digits"_a, "levels"_a, "targets"_a, "feedback"_a,
             "pivots"_a, "units"_a, "errors"_a.noconvert(), "scales"_a.noconvert(), "codes"_a.noconvert());
}
