// Byte operations for the integer kernel, on AVX2 and AVX-512.
//
// The kernel takes 256 weights as 16 lanes, in four chunks of four. AVX-512 holds them all in one vector. AVX2 takes
// them in two parts, so most functions here take the `part`, which is always 0 on AVX-512.
#pragma once

#include "matmul/lanes.h"

namespace qbench::QBENCH_ISA {

constexpr int kParts = 16 / kLanes;
constexpr int32_t kEachOfFour = 0x01010101;

// A constant for each of the 16 lanes.
struct PerLane {
  alignas(64) uint32_t values[16] = {};

  template <class Function>
  constexpr PerLane(Function of_lane) {
    for (int lane = 0; lane < 16; ++lane) values[lane] = of_lane(lane);
  }
  QBENCH_INLINE vuint operator[](int part) const { return load<vuint>(values + kLanes * part); }
};

// For `pick_bytes`: the bytes of a lane, lowest first. Those left out are zero.
constexpr uint32_t byte_list(uint32_t a, uint32_t b = 0x80, uint32_t c = 0x80, uint32_t d = 0x80) {
  return a | b << 8 | c << 16 | d << 24;
}

QBENCH_INLINE vint larger(vint a, vint b) { return a > b ? a : b; }

// repeat_8, repeat_16, repeat_32: that many bytes, over and over.
// runs_of_32: 32 bytes for each half of the lanes, `apart` bytes apart.
// chunks: the 16 bytes at p + offset(chunk), in each chunk.
// pick_bytes: bytes by their index in their own chunk.
// pick_lanes: lane i of a twice, and then lane i of b twice, in each chunk.
// alternate_lanes: lanes i and i + 2 of a, and then of b, in each chunk. AVX2 only.
// spread: for each lane, one of a vector's first eight.
// multiply_pairs: unsigned bytes times signed ones, with neighbours added into 16 bits.
// every_other: the even or the odd lanes of a and then b.
// move_bits: bit `from` of each byte to bit `to`. The caller masks what else moves.

#if defined(__AVX512F__)

QBENCH_INLINE vuint repeat_8(const uint8_t* p) { return vuint(_mm512_set1_epi64(load<int64_t>(p))); }
QBENCH_INLINE vuint repeat_16(const uint8_t* p) { return vuint(_mm512_broadcast_i32x4(load<__m128i>(p))); }
QBENCH_INLINE vuint repeat_32(const uint8_t* p) { return vuint(_mm512_broadcast_i64x4(load<__m256i>(p))); }

QBENCH_INLINE vuint runs_of_32(const uint8_t* p, int apart, int) {
  if (apart == 32) return load<vuint>(p);
  return vuint(_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(p)), load<__m256i>(p + apart), 1));
}

template <class Offset>
QBENCH_INLINE vuint chunks(const uint8_t* p, Offset offset, int) {
  const auto chunk = [&](int c) { return load<__m128i>(p + offset(c)); };
  const __m512i two = _mm512_castsi256_si512(_mm256_set_m128i(chunk(1), chunk(0)));
  return vuint(_mm512_inserti32x4(_mm512_inserti32x4(two, chunk(2), 2), chunk(3), 3));
}

QBENCH_INLINE vuint pick_bytes(vuint v, vuint index) { return vuint(_mm512_shuffle_epi8(__m512i(v), __m512i(index))); }

template <int kLane>
QBENCH_INLINE vuint pick_lanes(vuint a, vuint b) {
  return vuint(_mm512_shuffle_ps(vfloat(a), vfloat(b), kLane * 0x55));
}

QBENCH_INLINE vuint spread(__m256i v, vuint index) {
  return vuint(_mm512_permutexvar_epi32(__m512i(index), _mm512_castsi256_si512(v)));
}

QBENCH_INLINE vuint multiply_pairs(vuint a, vuint b) { return vuint(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }

QBENCH_INLINE vint round_to_int(vfloat v) { return vint(_mm512_cvtps_epi32(v)); }

QBENCH_INLINE vfloat every_other(vfloat a, vfloat b, bool odd) {
  return _mm512_permutex2var_ps(a, __m512i(2 * lane_index() + int(odd)), b);
}

QBENCH_INLINE vuint move_bits(vuint v, vuint from, int to) {
  return vuint(_mm512_rorv_epi32(__m512i(v), __m512i(from - to)));
}

// Only this instruction needs VNNI, so the rest of the build does not assume it.
QBENCH_INLINE bool has_byte_products() { return __builtin_cpu_supports("avx512vnni"); }

// Words `index` of 64 bytes at `first` followed by 64 at `second`.
QBENCH_INLINE vuint pick_words(const uint8_t* first, const uint8_t* second, vuint index) {
  return vuint(_mm512_permutex2var_epi16(load<__m512i>(first), __m512i(index), load<__m512i>(second)));
}

// The rows take turns, so that each instruction's latency is hidden behind the other rows'.
template <int kRows>
QBENCH_INLINE void add_products(vint (&sums)[kRows], const vuint (&codes)[kRows][4], const vint (&digits)[4]) {
  QBENCH_UNROLL
  for (int i = 0; i < 4; ++i) {
    QBENCH_UNROLL
    for (int r = 0; r < kRows; ++r) {
      vint sum = sums[r];
      asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes[r][i]), "v"(digits[i]));
      sums[r] = sum;
    }
  }
}

// For each lane of each row: 16 codes of at most kLargest, times 16 numbers of three signed bytes.
template <int kLargest, int kRows>
QBENCH_INLINE void multiply_codes(const vuint (&codes)[kRows][4], const vint (&digits)[3][4], vfloat (&out)[kRows]) {
  vint high[kRows] = {}, low[kRows] = {};
  add_products(high, codes, digits[2]);
  add_products(low, codes, digits[1]);
  QBENCH_UNROLL
  for (int r = 0; r < kRows; ++r) low[r] <<= 8;
  add_products(low, codes, digits[0]);
  QBENCH_UNROLL
  for (int r = 0; r < kRows; ++r) out[r] = to_float(high[r]) * 65536.0f + to_float(low[r]);
}

#else

QBENCH_INLINE vuint repeat_8(const uint8_t* p) { return vuint(_mm256_set1_epi64x(load<int64_t>(p))); }
QBENCH_INLINE vuint repeat_16(const uint8_t* p) { return vuint(_mm256_broadcastsi128_si256(load<__m128i>(p))); }
QBENCH_INLINE vuint repeat_32(const uint8_t* p) { return load<vuint>(p); }
QBENCH_INLINE vuint runs_of_32(const uint8_t* p, int apart, int part) { return load<vuint>(p + apart * part); }

template <class Offset>
QBENCH_INLINE vuint chunks(const uint8_t* p, Offset offset, int part) {
  return vuint(_mm256_set_m128i(load<__m128i>(p + offset(2 * part + 1)), load<__m128i>(p + offset(2 * part))));
}

QBENCH_INLINE vuint pick_bytes(vuint v, vuint index) { return vuint(_mm256_shuffle_epi8(__m256i(v), __m256i(index))); }

template <int kLane>
QBENCH_INLINE vuint pick_lanes(vuint a, vuint b) {
  return vuint(_mm256_shuffle_ps(vfloat(a), vfloat(b), kLane * 0x55));
}

template <int kLane>
QBENCH_INLINE vuint alternate_lanes(vuint a, vuint b) {
  return vuint(_mm256_shuffle_ps(vfloat(a), vfloat(b), 0x88 + kLane * 0x55));
}

QBENCH_INLINE vuint spread(__m256i v, vuint index) { return vuint(_mm256_permutevar8x32_epi32(v, __m256i(index))); }
QBENCH_INLINE vuint multiply_pairs(vuint a, vuint b) { return vuint(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
QBENCH_INLINE vuint move_bits(vuint v, vuint from, int to) { return v >> from << to; }
QBENCH_INLINE vint round_to_int(vfloat v) { return vint(_mm256_cvtps_epi32(v)); }
QBENCH_INLINE bool has_byte_products() { return true; }

QBENCH_INLINE vfloat every_other(vfloat a, vfloat b, bool odd) {
  const __m256 pairs = odd ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
  return vfloat(_mm256_permute4x64_pd(__m256d(pairs), 0xD8));
}

template <int kLargest>
QBENCH_INLINE vint sum_products(const vuint (&codes)[4], const vint (&digits)[4], int16_t factor) {
  const auto two = [&](int i) {
    return _mm256_add_epi16(__m256i(multiply_pairs(codes[i], vuint(digits[i]))),
                            __m256i(multiply_pairs(codes[i + 1], vuint(digits[i + 1]))));
  };
  const auto widen = [&](__m256i words) { return vint(_mm256_madd_epi16(words, _mm256_set1_epi16(factor))); };
  // Sixteen bits hold eight products of five-bit codes, or four of six-bit ones.
  static_assert(kLargest < 64);
  return kLargest < 32 ? widen(_mm256_add_epi16(two(0), two(2))) : widen(two(0)) + widen(two(2));
}

template <int kLargest>
QBENCH_INLINE void multiply_codes(const vuint (&codes)[1][4], const vint (&digits)[3][4], vfloat (&out)[1]) {
  const vint low = sum_products<kLargest>(codes[0], digits[0], 1) + sum_products<kLargest>(codes[0], digits[1], 256);
  out[0] = to_float(sum_products<kLargest>(codes[0], digits[2], 1)) * 65536.0f + to_float(low);
}

#endif

// VNNI takes whole bytes, so a bit field may stay where it is, at the cost of a known factor in its lane's sum.
constexpr bool kFieldsStay = kLanes == 16;

// In each byte, a field of kWidth bits: the lowest in a chunk's first lane, and the next up in each lane after it.
template <int kWidth, bool kStay = kFieldsStay>
struct Fields {
  static constexpr int start(int lane) { return lane * kWidth % 8; }
  static constexpr int factor(int lane) { return kStay ? 1 << start(lane) : 1; }

  static QBENCH_INLINE vuint of(vuint v) {
    constexpr uint32_t kMask = ((1 << kWidth) - 1) * kEachOfFour;
    static constexpr PerLane starts = [](int lane) { return start(lane); };
    return kStay ? v & kMask << starts[0] : v >> starts[0] & kMask;
  }
};

}  // namespace qbench::QBENCH_ISA
