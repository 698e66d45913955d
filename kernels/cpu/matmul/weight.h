// What the bindings hand to the kernels. Plain data only, as every instruction set's build sees it.
#pragma once

#include <cstdint>

#include "integers.h"
#include "isa.h"
#include "matmul/codebook.h"

namespace qbench {

enum class Kind {
  int8, f16, bf16, int4, intn, mxfp4, mx4, mx4_e3m0,
  fp8, fp8_e5m2, fp8_block, fp8_e5m2_block, mxfp8, mxfp8_e5m2, mxfp6, mxfp6_e3m2, nvfp4,
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k,
  iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_xs, iq4_nl, tq1_0, tq2_0, ggml_mxfp4,
  iq1_s, iq1_m, q1_0, q2_0, ggml_nvfp4, f8_e4m3,
};

struct Plane {
  const uint8_t* bytes;
  int64_t row_bytes;
};

// The side of the square that shares a scale in FP8's block layouts.
constexpr int64_t kTile = 128;

// Float32 scales [matrices, bands, n]. A band is `band_rows` rows, or with one band the whole matrix. A scale for
// each row is such a plane too, whose matrices are one row high.
struct SharedPlane : Plane {
  int64_t matrix_rows, bands, band_rows;
};

// A packed [rows, cols] weight whose planes are known to be of the right size.
struct Weight {
  Kind kind;
  int64_t rows, cols, block;
  Plane data, scales, zeros, high;
  SharedPlane shared;
  const Codebook* codebook;  // the IQ types only
  Integers integers;         // intn only
};

// out[tokens, rows] = x[tokens, cols] @ weight.T + bias[rows], all contiguous. The bias may be null.
struct Product {
  float* out;
  const float* x;
  const float* bias;
  int64_t tokens;
};

// The value of every float16. A load broadcasts a block's scale from here for free, where converting it would queue
// for the shuffle units that the decoders are bound by.
struct HalfTable {
  float values[1 << 16];
  HalfTable();
};
extern __attribute__((visibility("hidden"))) const HalfTable half_table;

enum class Precision { float32, float16, bfloat16 };

// Writes `count` rows: those at `indices`, or with null the first ones.
QBENCH_DECLARE(void decode(const Weight& weight, const int64_t* indices, int64_t count, Precision precision, void* out))
// False if there was no memory for the scratch space.
QBENCH_DECLARE(bool linear(const Weight& weight, const Product& product))

// The widest row whose products of int8 weights and activations cannot overflow an int32.
constexpr int64_t kWidestW8A8 = 1 << 17;
// For int8 weights that are not empty rows. Each token is rounded to int8 under `scale`, or with null under its own.
QBENCH_DECLARE(bool linear_w8a8(const Weight& weight, const Product& product, const float* scale))

}  // namespace qbench
