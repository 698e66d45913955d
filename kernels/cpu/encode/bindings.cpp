// `_core.encode`: checks that the buffers fit the layout, then runs its encoder without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>
#include <string>

#include "encode.h"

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
  int64_t block, data, scales = 0, zeros = 0;
};

Target find_target(const std::string& kind, int64_t cols, int64_t group, bool has_levels) {
  const auto blocks = [&](Encoder* encode, int64_t weights, int64_t bytes) {
    return Target{encode, weights, cols / weights * bytes};
  };
  if (kind == "int8") return {QBENCH_DISPATCH(encode_int8), 1, cols, 4};
  if (kind == "fp8") return {QBENCH_DISPATCH(encode_fp8), 1, cols, 4};
  if (kind == "f16") return blocks(QBENCH_DISPATCH(encode_f16), 1, 2);
  if (kind == "bf16") return blocks(QBENCH_DISPATCH(encode_bf16), 1, 2);
  if (kind == "mxfp4") return {QBENCH_DISPATCH(encode_mxfp4), 32, cols / 2, cols / 32};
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
  if (kind == "tq1_0") return blocks(QBENCH_DISPATCH(encode_tq1_0), 256, 54);
  if (kind == "tq2_0") return blocks(QBENCH_DISPATCH(encode_tq2_0), 256, 66);
  if (kind == "ggml_mxfp4") return blocks(QBENCH_DISPATCH(encode_ggml_mxfp4), 32, 17);
  if (kind == "iq4_nl" && has_levels) return blocks(QBENCH_DISPATCH(encode_iq4_nl), 32, 18);
  if (kind == "iq4_xs" && has_levels) return blocks(QBENCH_DISPATCH(encode_iq4_xs), 256, 136);
  if (group > 0 && group % 2 == 0) {
    const int64_t groups = cols / group;
    if (kind == "int4") return {QBENCH_DISPATCH(encode_int4), group, cols / 2, 2 * groups, (groups + 1) / 2};
    if (kind == "mx4") return blocks(QBENCH_DISPATCH(encode_mx4), group, group / 2 + 1);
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

bool encode(const std::string& kind, int64_t group, int rounding, Array<const float, 2> weight,
            std::optional<Array<const float, 1>> importance, Plane data, Plane scales, Plane zeros,
            Levels levels) {
  const int64_t rows = weight.shape(0), cols = weight.shape(1);
  const Target target = find_target(kind, cols, group, levels.has_value());
  if (cols == 0 || cols % target.block) throw nb::value_error("a row is not a whole number of blocks");
  if (importance && int64_t(importance->shape(0)) != cols) throw nb::value_error("the importance does not fit a row");
  const EncodeJob job{weight.data(),
                      importance ? importance->data() : nullptr,
                      rows,
                      cols,
                      target.block,
                      Rounding(rounding),
                      output(data, rows, target.data),
                      output(scales, rows, target.scales),
                      output(zeros, rows, target.zeros),
                      levels ? levels->data() : nullptr};
  nb::gil_scoped_release released;
  return target.encode(job);
}

}  // namespace
}  // namespace qbench

void bind_encoders(nb::module_& module) {
  // noconvert: a converted plane would be a copy, and the caller's would stay unwritten.
  module.def("encode", qbench::encode, nb::arg("kind"), nb::arg("group"), nb::arg("rounding"), nb::arg("weight"),
             nb::arg("importance").none(), nb::arg("data").noconvert(), nb::arg("scales").noconvert() = nb::none(),
             nb::arg("zeros").noconvert() = nb::none(), nb::arg("levels") = nb::none());
}
