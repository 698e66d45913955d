// The formats that fit any width: int8, fp8, f16 and bf16. No result depends on an order, so lanes run along a row.
#include "encode.h"
#include "lanes.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

using ByteLanes = uint8_t __attribute__((vector_size(kLanes)));
using HalfLanes = uint16_t __attribute__((vector_size(2 * kLanes)));

// Below this many weights, waking the threads costs more than they save.
constexpr int64_t kThreadedWeights = 1 << 15;

// Calls visit(values, column, count) along a row. The last values are padded with zeros.
template <class Visit>
QBENCH_INLINE void for_each_vector(const float* row, int64_t cols, Visit visit) {
  int64_t column = 0;
  for (; column + kLanes <= cols; column += kLanes) visit(load<vfloat>(row + column), column, kLanes);
  if (column == cols) return;
  vfloat rest{};
  __builtin_memcpy(&rest, row + column, (cols - column) * sizeof(float));
  visit(rest, column, int(cols - column));
}

// encode(values, row) returns the lanes that met a number that is not finite.
template <class Encode>
bool for_each_row(const EncodeJob& job, Encode encode) {
  bool finite = true;
#pragma omp parallel for schedule(dynamic, 16) reduction(&& : finite) if (job.rows * job.cols >= kThreadedWeights)
  for (int64_t row = 0; row < job.rows; ++row) finite = !any(encode(job.weight + row * job.cols, row)) && finite;
  return finite;
}

// Scales each row so that its peak becomes Top, and stores a byte code(value / scale).
template <int Top, class Code>
bool encode_scaled_bytes(const EncodeJob& job, Code code) {
  return for_each_row(job, [&](const float* values, int64_t row) {
    // The bits of magnitudes sort as the magnitudes do, with NaN above all.
    vint peaks{};
    for_each_vector(values, job.cols, [&](vfloat v, int64_t, int) {
      const vint size = bits_of(magnitude(v));
      peaks = size > peaks ? size : peaks;
    });
    int32_t peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    const vfloat scale = from_bits(splat(peak)) / float(Top);
    store<float>(job.scales.bytes + row * job.scales.row_bytes, scale[0]);

    uint8_t* out = job.data.bytes + row * job.data.row_bytes;
    for_each_vector(values, job.cols, [&](vfloat v, int64_t column, int count) {
      const ByteLanes bytes = __builtin_convertvector(code(clamp(in_units(v, scale), -Top, Top)), ByteLanes);
      __builtin_memcpy(out + column, &bytes, count);
    });
    return not_finite(scale * float(Top));
  });
}

// Each lane's upper 16 bits.
QBENCH_INLINE HalfLanes upper_halves(vint v) {
#if defined(__x86_64__) && !defined(__AVX2__)
  // SSE2 narrows only with saturation, which the compiler does not find.
  return bit_cast<HalfLanes>(_mm_cvtsi128_si64(_mm_packs_epi32(__m128i(v >> 16), __m128i{})));
#else
  return __builtin_convertvector(vuint(v) >> 16, HalfLanes);
#endif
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

bool encode_int8(const EncodeJob& job) {
  return encode_scaled_bytes<127>(job, [](vfloat v) { return nearest_integer(v); });
}

bool encode_fp8(const EncodeJob& job) {
  return encode_scaled_bytes<448>(job, [](vfloat v) { return small_float<4, 3, 0x7e>(v); });
}

bool encode_f16(const EncodeJob& job) {
  return encode_words<kHalfInfinity>(job, [](vfloat v) {
#if defined(__AVX512F__)
    return HalfLanes(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return HalfLanes(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    return upper_halves(vint(vuint(to_half(v)) << 16));
#endif
  });
}

bool encode_bf16(const EncodeJob& job) {
  return encode_words<0x7f80>(job, [](vfloat v) {
    // NaN becomes Inf first, as rounding could carry out of its exponent.
    const vint bits = bits_of(lesser(v, splat(__builtin_inff())));
    return upper_halves(bits + 0x7fff + (bits >> 16 & 1));
  });
}

}  // namespace qbench::QBENCH_ISA
