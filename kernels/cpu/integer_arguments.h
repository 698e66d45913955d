// How the bindings read an `Integers`. No kernel includes this.
#pragma once

#include <stdexcept>
#include <tuple>

#include "integers.h"

namespace qbench {

// bits, symmetric, rows, cols
using IntegerArguments = std::tuple<int, bool, int64_t, int64_t>;

// For rows of `width` weights.
inline Integers checked_integers(const IntegerArguments& arguments, int64_t width) {
  const auto [bits, symmetric, rows, cols] = arguments;
  // The upper limit keeps sizes from overflowing.
  const auto in_range = [](int64_t size) { return size >= 0 && size < int64_t{1} << 48; };
  const bool grouped = rows == 1 && cols > 0;
  if (bits < 2 || bits > 8 || !in_range(rows) || !in_range(cols) || !in_range(width) || (grouped && width % cols)) {
    throw std::invalid_argument("no layout of such integers fits this width");
  }
  return {bits, symmetric, rows, cols, grouped};
}

// The bytes in a row of each plane.
struct IntegerRows {
  int64_t data, scales, zeros;
};

inline IntegerRows integer_rows(const Integers& form, int64_t width) {
  const auto stream = [&](int64_t count) { return (count * form.bits + 7) / 8; };
  const int64_t groups = form.cols ? (width + form.cols - 1) / form.cols : 1;
  if (form.grouped) return {stream(width), 2 * groups, form.symmetric ? 0 : stream(groups)};
  return {stream(width), (form.symmetric ? 4 : 8) * groups, 0};
}

}  // namespace qbench
