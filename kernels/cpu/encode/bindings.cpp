// `_core.encode`: checks that the buffers fit the layout, then runs its encoder without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <string>

#include "encode.h"
#include "integer_arguments.h"
#include "integer_job.h"

namespace nb = nanobind;

namespace qbench {
namespace {

template <class T, int Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Plane = std::optional<Array<uint8_t, 2>>;
using Levels = std::optional<nb::ndarray<const int8_t, nb::shape<16>, nb::c_contig, nb::device::cpu>>;

// An encoder, the weights in its block, and the bytes that it writes to a row of each plane.
struct Target {
  Encoder* encode;
  int64_t block, data, scales = 0, zeros = 0, high = 0;
  int64_t shared = 0, band = 0;  // the rows that share a row of that plane, or 0 for all
  bool pads = false;
};

Target find_target(const std::string& kind, int64_t cols, int64_t group, bool has_levels) {
  const auto blocks = [&](Encoder* encode, int64_t weights, int64_t bytes) {
    return Target{encode, weights, cols / weights * bytes};
  };
  const auto by_matrix = [&](Encoder* encode) { return Target{encode, 1, cols, 0, 0, 0, 4}; };
  const auto by_tile = [&](Encoder* encode) {
    return Target{encode, 1, cols, 0, 0, 0, (cols + kTileSide - 1) / kTileSide * 4, kTileSide};
  };
  const auto padded = [&](Encoder* encode) {
    return Target{encode, group, ((cols - 1) / group + 1) * (group / 2 + 1), 0, 0, 0, 0, 0, true};
  };
  if (kind == "int8") return {QBENCH_DISPATCH(encode_int8), 1, cols, 4};
  if (kind == "fp8") return {QBENCH_DISPATCH(encode_fp8), 1, cols, 4};
  if (kind == "fp8_e5m2") return {QBENCH_DISPATCH(encode_fp8_e5m2), 1, cols, 4};
  if (kind == "fp8_tensor") return by_matrix(QBENCH_DISPATCH(encode_fp8_tensor));
  if (kind == "fp8_e5m2_tensor") return by_matrix(QBENCH_DISPATCH(encode_fp8_e5m2_tensor));
  if (kind == "fp8_block") return by_tile(QBENCH_DISPATCH(encode_fp8_block));
  if (kind == "fp8_e5m2_block") return by_tile(QBENCH_DISPATCH(encode_fp8_e5m2_block));
  if (kind == "f16") return blocks(QBENCH_DISPATCH(encode_f16), 1, 2);
  if (kind == "bf16") return blocks(QBENCH_DISPATCH(encode_bf16), 1, 2);
  if (kind == "mxfp4") return {QBENCH_DISPATCH(encode_mxfp4), 32, cols / 2, cols / 32};
  if (kind == "mxfp6") return {QBENCH_DISPATCH(encode_mxfp6), 32, cols / 2, cols / 32, 0, cols / 4};
  if (kind == "mxfp6_e3m2") return {QBENCH_DISPATCH(encode_mxfp6_e3m2), 32, cols / 2, cols / 32, 0, cols / 4};
  if (kind == "mxfp8") return {QBENCH_DISPATCH(encode_mxfp8), 32, cols, cols / 32};
  if (kind == "mxfp8_e5m2") return {QBENCH_DISPATCH(encode_mxfp8_e5m2), 32, cols, cols / 32};
  if (kind == "nvfp4") return {QBENCH_DISPATCH(encode_nvfp4), 16, cols / 2, cols / 16, 0, 0, 4};
  if (kind == "q2_k") return blocks(QBENCH_DISPATCH(encode_q2_k), 256, 84);
  if (kind == "q3_k") return blocks(QBENCH_DISPATCH(encode_q3_k), 256, 110);
  if (kind == "q4_k") return blocks(QBENCH_DISPATCH(encode_q4_k), 256, 144);
  if (kind == "q5_k") return blocks(QBENCH_DISPATCH(encode_q5_k), 256, 176);
  if (kind == "q6_k") return blocks(QBENCH_DISPATCH(encode_q6_k), 256, 210);
  if (kind == "q4_0") return blocks(QBENCH_DISPATCH(encode_q4_0), 32, 18);
  if (kind == "q4_1") return blocks(QBENCH_DISPATCH(encode_q4_1), 32, 20);
  if (kind == "q5_0") return blocks(QBENCH_DISPATCH(encode_q5_0), 32, 22);
  if (kind == "q5_1") return blocks(QBENCH_DISPATCH(encode_q5_1), 32, 24);
  if (kind == "q8_0") return blocks(QBENCH_DISPATCH(encode_q8_0), 32, 34);
  if (kind == "q1_0") return blocks(QBENCH_DISPATCH(encode_q1_0), 128, 18);
  if (kind == "q2_0") return blocks(QBENCH_DISPATCH(encode_q2_0), 64, 18);
  if (kind == "ggml_nvfp4") return blocks(QBENCH_DISPATCH(encode_ggml_nvfp4), 64, 36);
  if (kind == "f8_e4m3") return blocks(QBENCH_DISPATCH(encode_f8_e4m3), 1, 1);
  if (kind == "tq1_0") return blocks(QBENCH_DISPATCH(encode_tq1_0), 256, 54);
  if (kind == "tq2_0") return blocks(QBENCH_DISPATCH(encode_tq2_0), 256, 66);
  if (kind == "ggml_mxfp4") return blocks(QBENCH_DISPATCH(encode_ggml_mxfp4), 32, 17);
  if (kind == "iq4_nl" && has_levels) return blocks(QBENCH_DISPATCH(encode_iq4_nl), 32, 18);
  if (kind == "iq4_xs" && has_levels) return blocks(QBENCH_DISPATCH(encode_iq4_xs), 256, 136);
  if (group > 0 && group % 2 == 0) {
    const int64_t groups = cols / group;
    if (kind == "int4") return {QBENCH_DISPATCH(encode_int4), group, cols / 2, 2 * groups, (groups + 1) / 2};
    if (kind == "mx4") return padded(QBENCH_DISPATCH(encode_mx4));
    if (kind == "mx4_e3m0") return padded(QBENCH_DISPATCH(encode_mx4_e3m0));
  }
  throw nb::value_error(("no encoder for " + kind + " in groups of " + std::to_string(group)).c_str());
}

OutputPlane output(const Plane& plane, int64_t rows, int64_t row_bytes) {
  if (row_bytes == 0) return {};
  if (!plane || int64_t(plane->shape(0)) != rows || int64_t(plane->shape(1)) != row_bytes) {
    throw nb::value_error("a plane is missing, or does not fit the weight");
  }
  return {plane->data(), row_bytes};
}

bool encode(const std::string& kind, int64_t group, int scale_rule, Array<const float, 2> weight,
            std::optional<Array<const float, 1>> importance, Plane data, Plane scales, Plane zeros, Levels levels,
            Plane high, Plane shared, float peak, bool stochastic_casting, uint32_t scale_key, uint32_t element_key,
            int64_t first_row) {
  const int64_t rows = weight.shape(0), cols = weight.shape(1);
  const Target target = find_target(kind, cols, group, levels.has_value());
  if (cols == 0 || (cols % target.block && !target.pads)) {
    throw nb::value_error("a row is not a whole number of blocks");
  }
  if (importance && int64_t(importance->shape(0)) != cols) throw nb::value_error("the importance does not fit a row");
  const EncodeJob job{weight.data(),
                      importance ? importance->data() : nullptr,
                      rows,
                      cols,
                      target.block,
                      {ScaleRule(scale_rule), stochastic_casting, scale_key, element_key, first_row},
                      output(data, rows, target.data),
                      output(scales, rows, target.scales),
                      output(zeros, rows, target.zeros),
                      levels ? levels->data() : nullptr,
                      output(high, rows, target.high),
                      output(shared, target.band ? (rows + target.band - 1) / target.band : 1, target.shared),
                      peak};
  nb::gil_scoped_release released;
  return target.encode(job);
}

bool encode_integers(const IntegerArguments& integers, Array<const float, 2> weight, float low, float high, Plane data,
                     Plane scales, Plane zeros) {
  const int64_t rows = weight.shape(0), cols = weight.shape(1);
  if (rows == 0 || cols == 0) throw nb::value_error("the weight is empty");
  const Integers form = checked_integers(integers, cols);
  const IntegerRows bytes = integer_rows(form, cols);
  const IntegerJob job{weight.data(),
                       rows,
                       cols,
                       form,
                       output(data, rows, bytes.data),
                       output(scales, form.rows ? (rows + form.rows - 1) / form.rows : 1, bytes.scales),
                       output(zeros, rows, bytes.zeros),
                       low,
                       high};
  nb::gil_scoped_release released;
  return QBENCH_DISPATCH(encode_integers)(job);
}

}  // namespace
}  // namespace qbench

void bind_encoders(nb::module_& module) {
  using namespace nb::literals;
  // noconvert: a converted plane would be a copy, and the caller's would stay unwritten.
  module.def("encode", qbench::encode, "kind"_a, "group"_a, "scale_rule"_a, "weight"_a, "importance"_a.none(),
             "data"_a.noconvert(), "scales"_a.noconvert() = nb::none(), "zeros"_a.noconvert() = nb::none(),
             "levels"_a = nb::none(), "high"_a.noconvert() = nb::none(), "shared"_a.noconvert() = nb::none(),
             "peak"_a = 0.0f, "stochastic_casting"_a = false, "scale_key"_a = 0, "element_key"_a = 0,
             "first_row"_a = 0);
  module.def("encode_integers", qbench::encode_integers, "integers"_a, "weight"_a, "low"_a, "high"_a,
             "data"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert() = nb::none());
}
