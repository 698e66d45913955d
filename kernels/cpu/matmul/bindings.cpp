// `_core.Weight`: a packed weight's planes, checked once. No buffer or index reaches a kernel unchecked.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "integer_arguments.h"
#include "matmul/weight.h"

namespace nb = nanobind;

namespace qbench {

HalfTable::HalfTable() {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? std::ldexp(float(fraction), -24)
                                       : std::ldexp(float(1024 + fraction), exponent - 25);
    values[bits] = bits >> 15 ? -size : size;
  }
}
const HalfTable half_table;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using SharedBytes = nb::ndarray<const uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Points = nb::ndarray<const int8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Signs = nb::ndarray<const uint8_t, nb::shape<128>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using HalfOutput = nb::ndarray<uint16_t, nb::c_contig, nb::device::cpu>;

// What shares a float32 scale, in the FP8 layouts and nvfp4.
enum class Sharing { none, row, matrix, tile };

struct KindInfo {
  const char* name;
  Kind kind;
  int64_t block;       // 0 where the caller chooses
  int64_t data_bytes;  // for each block; where the caller chooses, beyond its codes
  // The shape of its codebook, if it has one. The IQ4 levels are points of one weight.
  int points = 0, width = 0, sign_fields = 0;
  Sharing sharing = Sharing::none;
  int64_t scale_bytes = 0, high_bytes = 0;  // for each block
};

constexpr KindInfo scaled(const char* name, Kind kind, int64_t block, int64_t data_bytes, Sharing sharing,
                          int64_t scale_bytes = 0, int64_t high_bytes = 0) {
  return {name, kind, block, data_bytes, 0, 0, 0, sharing, scale_bytes, high_bytes};
}

constexpr KindInfo kKinds[] = {
    scaled("fp8", Kind::fp8, 1, 1, Sharing::row),
    scaled("fp8_e5m2", Kind::fp8_e5m2, 1, 1, Sharing::row),
    scaled("fp8_tensor", Kind::fp8, 1, 1, Sharing::matrix),
    scaled("fp8_e5m2_tensor", Kind::fp8_e5m2, 1, 1, Sharing::matrix),
    scaled("fp8_block", Kind::fp8_block, 1, 1, Sharing::tile),
    scaled("fp8_e5m2_block", Kind::fp8_e5m2_block, 1, 1, Sharing::tile),
    scaled("mxfp4", Kind::mxfp4, 32, 16, Sharing::none, 1),
    scaled("mxfp6", Kind::mxfp6, 32, 16, Sharing::none, 1, 8),
    scaled("mxfp6_e3m2", Kind::mxfp6_e3m2, 32, 16, Sharing::none, 1, 8),
    scaled("mxfp8", Kind::mxfp8, 32, 32, Sharing::none, 1),
    scaled("mxfp8_e5m2", Kind::mxfp8_e5m2, 32, 32, Sharing::none, 1),
    scaled("nvfp4", Kind::nvfp4, 16, 8, Sharing::matrix, 1),
    scaled("int4", Kind::int4, 0, 0, Sharing::none, 2),
    {"mx4", Kind::mx4, 0, 1},       {"mx4_e3m0", Kind::mx4_e3m0, 0, 1},
    {"int8", Kind::int8, 1, 1},     {"f16", Kind::f16, 1, 2},
    {"q4_0", Kind::q4_0, 32, 18},   {"q4_1", Kind::q4_1, 32, 20},   {"q5_0", Kind::q5_0, 32, 22},
    {"q5_1", Kind::q5_1, 32, 24},   {"q8_0", Kind::q8_0, 32, 34},   {"q2_k", Kind::q2_k, 256, 84},
    {"q3_k", Kind::q3_k, 256, 110}, {"q4_k", Kind::q4_k, 256, 144}, {"q5_k", Kind::q5_k, 256, 176},
    {"q6_k", Kind::q6_k, 256, 210}, {"bf16", Kind::bf16, 1, 2},
    {"tq1_0", Kind::tq1_0, 256, 54},
    {"tq2_0", Kind::tq2_0, 256, 66},
    {"ggml_mxfp4", Kind::ggml_mxfp4, 32, 17},
    {"q1_0", Kind::q1_0, 128, 18},
    {"q2_0", Kind::q2_0, 64, 18},
    {"ggml_nvfp4", Kind::ggml_nvfp4, 64, 36},
    {"f8_e4m3", Kind::f8_e4m3, 1, 1},
    {"iq1_s", Kind::iq1_s, 256, 50, Codebook::kShiftedPoints, 8},
    {"iq1_m", Kind::iq1_m, 256, 56, Codebook::kShiftedPoints, 8},
    {"iq2_xxs", Kind::iq2_xxs, 256, 66, 256, 8, 128},
    {"iq2_xs", Kind::iq2_xs, 256, 74, 512, 8, 128},
    {"iq2_s", Kind::iq2_s, 256, 82, 1024, 8, 256},
    {"iq3_xxs", Kind::iq3_xxs, 256, 98, 256, 4, 128},
    {"iq3_s", Kind::iq3_s, 256, 110, 512, 4, 256},
    {"iq4_xs", Kind::iq4_xs, 256, 136, 16, 1},
    {"iq4_nl", Kind::iq4_nl, 32, 18, 16, 1},
};

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

const KindInfo& kind_named(const std::string& name) {
  for (const KindInfo& info : kKinds) {
    if (name == info.name) return info;
  }
  throw std::invalid_argument("unknown layout " + name);
}

template <class Array>
bool ends_with(const Array& array, int64_t width) {
  return array.ndim() > 0 && int64_t(array.shape(array.ndim() - 1)) == width;
}

template <class Array>
int64_t leading_size(const Array& array) {
  int64_t size = 1;
  for (size_t axis = 0; axis + 1 < array.ndim(); ++axis) size *= array.shape(axis);
  return size;
}

// One kind's codebook, which all its weights share.
class Tables {
 public:
  const Kind kind;
  const std::shared_ptr<Codebook> codebook = std::make_shared<Codebook>();

  Tables(const std::string& name, Points points, Signs signs) : kind(kind_named(name).kind) {
    const KindInfo& info = kind_named(name);
    require(info.points && int(points.shape(0)) == info.points && ends_with(points, info.width),
            "the codebook does not match the layout");
    if (info.width == 1) {
      std::copy_n(points.data(), 16, codebook->level_bytes);
    } else if (info.points == Codebook::kShiftedPoints) {
      const int count = points.size();
      for (int i = 0; i < 2 * count; ++i) codebook->shifted[i] = 8 * points.data()[i % count] + (i < count ? 1 : -1);
    } else {
      fill_grid(info, points.data(), signs.data());
    }
    std::copy_n(codebook->level_bytes, 16, codebook->levels);
  }

 private:
  void fill_grid(const KindInfo& info, const int8_t* points, const uint8_t* signs) {
    const int count = info.points * info.width;
    std::vector<int8_t> sizes(points, points + count);
    std::sort(sizes.begin(), sizes.end());
    sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
    require(int(sizes.size()) <= 32 / info.width, "the grid has too many different magnitudes");
    for (size_t rank = 0; rank < sizes.size(); ++rank) {
      codebook->level_bytes[rank] = sizes[rank];
      codebook->level_bytes[8 + rank] = -sizes[rank];
    }
    for (int i = 0; i < count; ++i) {
      const int rank = std::find(sizes.begin(), sizes.end(), points[i]) - sizes.begin(), j = i % info.width;
      codebook->points[i] = points[i];
      codebook->ranks[i / info.width] |= rank << (j % 4 * 4 + j / 4 * 2);
    }
    for (int field = 0; field < info.sign_fields; ++field) {
      const uint32_t bits = codebook->sign_bits[field] = info.sign_fields == 128 ? signs[field] : field;
      for (int j = 0; j < 8; ++j) codebook->sign_masks[8 * field + j] = bits >> j << 31;
    }
  }
};

Plane row_plane(const Bytes& array, int64_t rows, int64_t row_bytes) {
  const bool fits = array.is_valid() ? int64_t(array.shape(0)) == rows && ends_with(array, row_bytes) : !row_bytes;
  require(fits, "a plane is missing, or its shape does not match the layout");
  return {array.is_valid() ? array.data() : nullptr, row_bytes};
}

// `band_rows` is 0 for a whole matrix.
SharedPlane shared_plane(const SharedBytes& array, int64_t rows, int64_t band_rows, int64_t row_bytes) {
  require(array.is_valid(), "the plane that rows share is missing");
  const int64_t matrices = array.shape(0), bands = array.shape(1), out = matrices ? rows / matrices : 0;
  require(out * matrices == rows && ends_with(array, row_bytes) &&
              (matrices == 0 || bands == (band_rows ? (out + band_rows - 1) / band_rows : 1)),
          "the shape of the plane that rows share does not match the layout");
  return {{array.data(), row_bytes}, std::max<int64_t>(out, 1), bands, std::max<int64_t>(band_rows, 1)};
}

class Handle {
 public:
  Handle(const std::string& kind, int64_t block, int64_t cols, Bytes data, Bytes scales, Bytes zeros,
         const Tables* tables, Bytes high, SharedBytes shared)
      : planes_{data, scales, zeros, high}, shared_(shared), codebook_(tables ? tables->codebook : nullptr) {
    const KindInfo& info = kind_named(kind);
    require(tables ? tables->kind == info.kind : !info.points, "the codebook is missing, or is another layout's");
    require(info.block ? block == info.block : block > 0 && block % 2 == 0, "the layout has no such block size");
    // The upper limit keeps the sizes below from overflowing.
    require(cols >= 0 && cols < int64_t{1} << 48 && block < int64_t{1} << 48, "the width or the block is too large");
    require(cols % block == 0 || info.kind == Kind::mx4 || info.kind == Kind::mx4_e3m0,
            "the width is not a whole number of blocks");
    const int64_t rows = data.shape(0), blocks = (cols + block - 1) / block;

    const auto plane = [rows](const Bytes& array, int64_t row_bytes) { return row_plane(array, rows, row_bytes); };
    const bool per_row = info.kind == Kind::int8 || info.sharing == Sharing::row;
    const Plane scale_plane = plane(scales, per_row ? 4 : blocks * info.scale_bytes);
    const SharedPlane shared_rows =
        info.sharing == Sharing::tile     ? shared_plane(shared, rows, kTile, (cols + kTile - 1) / kTile * 4)
        : info.sharing == Sharing::matrix ? shared_plane(shared, rows, 0, 4)
                                          : SharedPlane{scale_plane, 1, 1, 1};
    weight_ = {info.kind,
               rows,
               cols,
               block,
               plane(data, blocks * (info.data_bytes + (info.block ? 0 : block / 2))),
               scale_plane,
               plane(zeros, info.kind == Kind::int4 ? (blocks + 1) / 2 : 0),
               plane(high, blocks * info.high_bytes),
               shared_rows,
               codebook_.get(),
               {}};
  }

  Handle(const IntegerArguments& integers, int64_t cols, Bytes data, Bytes scales, Bytes zeros, SharedBytes shared)
      : planes_{data, scales, zeros}, shared_(shared) {
    const Integers form = checked_integers(integers, cols);
    const IntegerRows bytes = integer_rows(form, cols);
    const int64_t rows = data.shape(0);
    const Plane scale_plane = row_plane(scales, rows, form.rows == 1 ? bytes.scales : 0);
    weight_ = {Kind::intn,
               rows,
               cols,
               1,
               row_plane(data, rows, bytes.data),
               scale_plane,
               row_plane(zeros, rows, bytes.zeros),
               {},
               form.rows == 1 ? SharedPlane{scale_plane, 1, 1, 1} : shared_plane(shared, rows, form.rows, bytes.scales),
               nullptr,
               form};
  }

  void decode(const Output& out, const Indices& indices) const { decode_as(Precision::float32, out, indices); }

  void decode_halves(const HalfOutput& out, bool bfloat, const Indices& indices) const {
    decode_as(bfloat ? Precision::bfloat16 : Precision::float16, out, indices);
  }

  template <class Array>
  void decode_as(Precision precision, const Array& out, const Indices& indices) const {
    // A copy, so that another thread cannot change an index after its check.
    std::vector<int64_t> chosen;
    if (indices.is_valid()) chosen.assign(indices.data(), indices.data() + indices.size());
    for (const int64_t index : chosen) {
      if (index < 0 || index >= weight_.rows) throw std::out_of_range("no row " + std::to_string(index));
    }
    const int64_t count = indices.is_valid() ? chosen.size() : weight_.rows;
    require(ends_with(out, weight_.cols) && leading_size(out) == count, "out does not match the rows to decode");

    nb::gil_scoped_release unlocked;
    QBENCH_DISPATCH(decode)(weight_, indices.is_valid() ? chosen.data() : nullptr, count, precision, out.data());
  }

  void linear(const Output& out, const Floats& x, const Floats& bias) const {
    const Product product = checked_product(out, x, bias);
    nb::gil_scoped_release unlocked;
    if (!QBENCH_DISPATCH(linear)(weight_, product)) throw std::bad_alloc();
  }

  void linear_w8a8(const Output& out, const Floats& x, const Floats& bias, std::optional<float> scale) const {
    require(weight_.kind == Kind::int8 && weight_.cols > 0 && weight_.cols <= kWidestW8A8,
            "the weight is not int8, or int32 cannot hold its sums");
    const Product product = checked_product(out, x, bias);
    nb::gil_scoped_release unlocked;
    if (!QBENCH_DISPATCH(linear_w8a8)(weight_, product, scale ? &*scale : nullptr)) throw std::bad_alloc();
  }

 private:
  Product checked_product(const Output& out, const Floats& x, const Floats& bias) const {
    require(ends_with(x, weight_.cols), "x does not match the weight's width");
    const int64_t tokens = leading_size(x);
    require(ends_with(out, weight_.rows) && leading_size(out) == tokens, "out does not match x and the weight");
    require(!bias.is_valid() || (bias.ndim() == 1 && ends_with(bias, weight_.rows)), "bias does not match the weight");
    return {out.data(), x.data(), bias.is_valid() ? bias.data() : nullptr, tokens};
  }

  // These keep alive what weight_ points into.
  Bytes planes_[4];
  SharedBytes shared_;
  std::shared_ptr<const Codebook> codebook_;
  Weight weight_;
};

}  // namespace
}  // namespace qbench

void bind_matmul(nb::module_& module) {
  using namespace qbench;
  using namespace nb::literals;
  nb::class_<Tables>(module, "Codebook")
      .def(nb::init<const std::string&, Points, Signs>(), "kind"_a, "points"_a, "signs"_a);
  // Without `noconvert`, an unsuitable array would be copied, and results written to the copy.
  nb::class_<Handle>(module, "Weight")
      .def(nb::init<const std::string&, int64_t, int64_t, Bytes, Bytes, Bytes, const Tables*, Bytes, SharedBytes>(),
           "kind"_a, "block"_a, "cols"_a, "data"_a.noconvert(), "scales"_a.noconvert() = nb::none(),
           "zeros"_a.noconvert() = nb::none(), "codebook"_a = nb::none(), "high"_a.noconvert() = nb::none(),
           "shared"_a.noconvert() = nb::none())
      .def(nb::init<const IntegerArguments&, int64_t, Bytes, Bytes, Bytes, SharedBytes>(), "integers"_a, "cols"_a,
           "data"_a.noconvert(), "scales"_a.noconvert() = nb::none(), "zeros"_a.noconvert() = nb::none(),
           "shared"_a.noconvert() = nb::none())
      .def("linear_w8a8", &Handle::linear_w8a8, "out"_a.noconvert(), "x"_a.noconvert(),
           "bias"_a.noconvert() = nb::none(), "scale"_a = nb::none())
      .def("decode", &Handle::decode, "out"_a.noconvert(), "indices"_a.noconvert() = nb::none())
      .def("decode_halves", &Handle::decode_halves, "out"_a.noconvert(), "bfloat"_a,
           "indices"_a.noconvert() = nb::none())
      .def("linear", &Handle::linear, "out"_a.noconvert(), "x"_a.noconvert(), "bias"_a.noconvert() = nb::none());
}
