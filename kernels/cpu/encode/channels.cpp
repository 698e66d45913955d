// The formats that fit any width: int8, FP8, f16 and bf16. No result depends on an order, so lanes run along a row.
#include "along_rows.h"
#include "elements.h"
#include "halves.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

using ByteLanes = uint8_t __attribute__((vector_size(kLanes)));

struct Int8 {
  static constexpr float kLargest = 127;
  static QBENCH_INLINE vint code(vfloat v) { return nearest_integer(v); }
};

// Stores the scale that turns the highest of `peaks` into the largest element, and returns it.
template <class E>
QBENCH_INLINE vfloat store_scale(vint peaks, uint8_t* out) {
  const vfloat scale = from_bits(splat(largest_lane(peaks))) / E::kLargest;
  store<float>(out, scale[0]);
  return scale;
}

// Stores a byte for each value / scale. Returns the lanes where a value, or the most that a byte means, is not finite.
template <class E>
QBENCH_INLINE vint store_codes(const float* values, int64_t cols, vfloat scale, uint8_t* out) {
  constexpr int kTop = int(E::kLargest);
  vint faults = not_finite(scale * E::kLargest);
  for_each_vector(values, cols, [&](vfloat v, int64_t column, int count) {
    const ByteLanes bytes = __builtin_convertvector(E::code(clamp(in_units(v, scale), -kTop, kTop)), ByteLanes);
    __builtin_memcpy(out + column, &bytes, count);
    faults |= not_finite(v);
  });
  return faults;
}

template <class E>
bool encode_by_row(const EncodeJob& job) {
  return for_each_row(job, [&](const float* values, int64_t row) {
    const vfloat scale = store_scale<E>(raise_peaks(vint{}, values, job.cols), job.scales.bytes + 4 * row);
    return store_codes<E>(values, job.cols, scale, job.data.bytes + row * job.cols);
  });
}

template <class E>
bool encode_by_matrix(const EncodeJob& job) {
  const vfloat scale = store_scale<E>(bits_of(magnitude(splat(job.peak))), job.shared.bytes);
  return for_each_row(job, [&](const float* values, int64_t row) {
    return store_codes<E>(values, job.cols, scale, job.data.bytes + row * job.cols);
  });
}

template <class E>
bool encode_by_tile(const EncodeJob& job) {
  const int64_t across = job.shared.row_bytes / 4, tiles = (job.rows + kTileSide - 1) / kTileSide * across;
  bool finite = true;
#pragma omp parallel for schedule(static) reduction(&& : finite) if (job.rows * job.cols >= kThreadedWeights)
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t top = tile / across * kTileSide, left = tile % across * kTileSide;
    const int64_t bottom = top + kTileSide < job.rows ? top + kTileSide : job.rows;
    const int64_t width = left + kTileSide < job.cols ? kTileSide : job.cols - left;
    vint peaks{}, faults{};
    for (int64_t row = top; row < bottom; ++row) peaks = raise_peaks(peaks, job.weight + row * job.cols + left, width);
    const vfloat scale = store_scale<E>(peaks, job.shared.bytes + 4 * tile);
    for (int64_t at = top * job.cols + left; at < bottom * job.cols; at += job.cols) {
      faults |= store_codes<E>(job.weight + at, width, scale, job.data.bytes + at);
    }
    finite = !any(faults) && finite;
  }
  return finite;
}

// Stores 16-bit floats, in which Infinity is a whole exponent field.
template <uint16_t Infinity, class Narrow>
bool encode_words(const EncodeJob& job, Narrow narrow) {
  return for_each_row(job, [&](const float* values, int64_t row) {
    uint8_t* out = job.data.bytes + row * job.data.row_bytes;
    HalfLanes faults{};
    for_each_vector(values, job.cols, [&](vfloat v, int64_t column, int count) {
      const HalfLanes words = narrow(v);
      __builtin_memcpy(out + 2 * column, &words, 2 * count);
      faults |= HalfLanes((words & Infinity) == Infinity);
    });
    return __builtin_convertvector(faults, vint);
  });
}

}  // namespace

bool encode_int8(const EncodeJob& job) { return encode_by_row<Int8>(job); }
bool encode_fp8(const EncodeJob& job) { return encode_by_row<E4M3>(job); }
bool encode_fp8_e5m2(const EncodeJob& job) { return encode_by_row<E5M2>(job); }
bool encode_fp8_tensor(const EncodeJob& job) { return encode_by_matrix<E4M3>(job); }
bool encode_fp8_e5m2_tensor(const EncodeJob& job) { return encode_by_matrix<E5M2>(job); }
bool encode_fp8_block(const EncodeJob& job) { return encode_by_tile<E4M3>(job); }
bool encode_fp8_e5m2_block(const EncodeJob& job) { return encode_by_tile<E5M2>(job); }

bool encode_f8_e4m3(const EncodeJob& job) {
  return for_each_row(job, [&](const float* values, int64_t row) {
    return store_codes<E4M3>(values, job.cols, splat(1.0f), job.data.bytes + row * job.cols);
  });
}

bool encode_f16(const EncodeJob& job) {
  return encode_words<kHalfInfinity>(job, [](vfloat v) { return to_float16(v); });
}

bool encode_bf16(const EncodeJob& job) {
  return encode_words<0x7f80>(job, [](vfloat v) { return to_bfloat16(v); });
}

}  // namespace qbench::QBENCH_ISA
