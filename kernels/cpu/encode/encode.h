// What the bindings hand to an encoder.
#pragma once

#include <cstdint>

#include "isa.h"

namespace qbench {

// How a group's peak becomes its exponent, in the order of SCALE_RULES in rounding.py.
enum class ScaleRule { nearest, floor, even, ceil, stochastic, rceil };

// `Rounding` in rounding.py.
struct Rounding {
  ScaleRule scale;
  bool stochastic_casting;
  uint32_t scale_key, element_key;
  int64_t first_row;
};

struct OutputPlane {
  uint8_t* bytes;
  int64_t row_bytes;
};

// The side of the square that shares a scale in FP8's block layouts.
constexpr int64_t kTileSide = 128;

struct EncodeJob {
  const float* weight;      // [rows, cols]
  const float* importance;  // [cols], or null
  int64_t rows, cols, group;
  Rounding rounding;
  OutputPlane data, scales, zeros;
  const int8_t* levels = nullptr;  // the 16 of the IQ4 types
  OutputPlane high{}, shared{};    // the plane that rows share has a row for each band of them
  float peak = 0;                  // of the whole matrix, where it has one scale
};

// An encoder returns false when a weight is out of its format's range, or a number that it stored is not finite.
using Encoder = bool(const EncodeJob&);

QBENCH_DECLARE(Encoder encode_int8, encode_f16, encode_bf16)
QBENCH_DECLARE(Encoder encode_fp8, encode_fp8_tensor, encode_fp8_block)
QBENCH_DECLARE(Encoder encode_fp8_e5m2, encode_fp8_e5m2_tensor, encode_fp8_e5m2_block)
QBENCH_DECLARE(Encoder encode_int4, encode_nvfp4, encode_mx4, encode_mx4_e3m0)
QBENCH_DECLARE(Encoder encode_mxfp4, encode_mxfp6, encode_mxfp6_e3m2, encode_mxfp8, encode_mxfp8_e5m2)
QBENCH_DECLARE(Encoder encode_q4_0, encode_q4_1, encode_q5_0, encode_q5_1, encode_q8_0)
QBENCH_DECLARE(Encoder encode_q2_k, encode_q3_k, encode_q4_k, encode_q5_k, encode_q6_k)
QBENCH_DECLARE(Encoder encode_iq4_nl, encode_iq4_xs, encode_tq1_0, encode_tq2_0, encode_ggml_mxfp4)
QBENCH_DECLARE(Encoder encode_q1_0, encode_q2_0, encode_ggml_nvfp4, encode_f8_e4m3)

}  // namespace qbench
