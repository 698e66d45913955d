// What the bindings hand to an encoder.
#pragma once

#include <cstdint>

#include "isa.h"

namespace qbench {

// How mx4 rounds log2 of a group's peak, in the order of ROUNDINGS in encoding.py.
enum class Rounding { nearest, floor, even, ceil };

struct OutputPlane {
  uint8_t* bytes;
  int64_t row_bytes;
};

struct EncodeJob {
  const float* weight;      // [rows, cols]
  const float* importance;  // [cols], or null
  int64_t rows, cols, group;
  Rounding rounding;
  OutputPlane data, scales, zeros;
  const int8_t* levels = nullptr;  // the 16 of the IQ4 types
};

// An encoder returns false when a weight is out of its format's range, or a number that it stored is not finite.
using Encoder = bool(const EncodeJob&);

QBENCH_DECLARE(Encoder encode_int8, encode_fp8, encode_f16, encode_bf16)
QBENCH_DECLARE(Encoder encode_int4, encode_mxfp4, encode_mx4)
QBENCH_DECLARE(Encoder encode_q4_0, encode_q4_1, encode_q5_0, encode_q5_1, encode_q8_0)
QBENCH_DECLARE(Encoder encode_q2_k, encode_q3_k, encode_q4_k, encode_q5_k, encode_q6_k)
QBENCH_DECLARE(Encoder encode_iq4_nl, encode_iq4_xs, encode_tq1_0, encode_tq2_0, encode_ggml_mxfp4)

}  // namespace qbench
