// What a decoder is, and the arithmetic that several share.
//
// A decoder turns one step of a row into vectors of weights. Decoding, the fused kernel and the tiled one are all
// built from it, so they multiply by the very weights that `decode` returns. It has:
//
//   kStep            the weights in a step
//   kBytes           the data plane's bytes in a step, at least
//   open(row, i)     prepares step i
//   get(v)           the step's vector v
//
// and may override the members of `Decoder`. Products of a scale and a code are exact in float32 for every format
// that then adds an offset, so fusing the two changes no bit.
#pragma once

#include "matmul/lanes.h"
#include "matmul/weight.h"

namespace qbench::QBENCH_ISA {

// A register of 16-bit words.
using vword = uint16_t __attribute__((vector_size(4 * kLanes)));

struct Row {
  const uint8_t *data, *scales, *zeros, *high, *shared;
  int64_t block;
  bool e3m0;
  const Codebook* codebook;
  Integers integers;

  Row() = default;
  QBENCH_INLINE Row(const Weight& weight, int64_t index)
      : data(weight.data.bytes + index * weight.data.row_bytes),
        scales(weight.scales.bytes + index * weight.scales.row_bytes),
        zeros(weight.zeros.bytes + index * weight.zeros.row_bytes),
        high(weight.high.bytes + index * weight.high.row_bytes),
        shared(weight.shared.bytes + band(weight.shared, index) * weight.shared.row_bytes),
        block(weight.block),
        e3m0(weight.kind == Kind::mx4_e3m0),
        codebook(weight.codebook),
        integers(weight.integers) {}

  static QBENCH_INLINE int64_t band(const SharedPlane& plane, uint64_t index) {
    if (plane.matrix_rows == 1) return index;
    const int64_t within = plane.bands > 1 ? index % plane.matrix_rows / plane.band_rows : 0;
    return index / plane.matrix_rows * plane.bands + within;
  }
};

struct Decoder {
  // Whether a row may end inside a step. `open_part(row, i, count)` then prepares it, padded with zeros.
  static constexpr bool kRagged = false;
  // Whether a row may end inside a step that is stored whole, with codes of zero after the row's end.
  static constexpr bool kPadded = false;

  // Where `get` mixes up a vector's lanes, it is cheaper to mix up the activations once than to sort every weight.
  static QBENCH_INLINE vfloat to_lane_order(vfloat v) { return v; }
  static QBENCH_INLINE vfloat from_lane_order(vfloat v) { return v; }

  // The scale that `get` left out, and how to apply it: to weights, or once to a whole dot product.
  static QBENCH_INLINE float row_scale(const Row&) { return 1; }
  template <class T>
  static QBENCH_INLINE T scale_row(T value, T) {
    return value;
  }
};

// As __builtin_prefetch numbers them.
enum class Cache { l2 = 2, l1 = 3 };

// The address is a number because it may lie past the weight's end.
template <int kBytes, Cache kCache>
QBENCH_INLINE void prefetch(uintptr_t address) {
  QBENCH_UNROLL
  for (int at = 0; at < kBytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, int(kCache));
  }
}

// Hardware prefetchers stop at each page, and the kernels are too busy to run far ahead of a miss.
template <int kBytes, Cache kCache = Cache::l1>
QBENCH_INLINE void prefetch_step(const Row& row, int64_t i, int lead = 1024) {
  prefetch<kBytes, kCache>(uintptr_t(row.data + kBytes * i) + lead);
}

// Four-bit codes, one in each lane. AVX-512 looks them up in a one-register table, which ignores the higher bits.
struct Nibbles {
  vint codes;

#if defined(__AVX512F__)
  QBENCH_INLINE vfloat affine(vfloat scale, vfloat offset) const {
    return look_up(to_float(lane_index()) * scale + offset, codes);
  }
  QBENCH_INLINE vfloat centred(vfloat zero, vfloat scale) const {
    return look_up((to_float(lane_index()) - zero) * scale, codes);
  }
  static QBENCH_INLINE Nibbles lowest(vint bits) { return {bits}; }
#else
  QBENCH_INLINE vfloat affine(vfloat scale, vfloat offset) const { return to_float(codes) * scale + offset; }
  QBENCH_INLINE vfloat centred(vfloat zero, vfloat scale) const { return (to_float(codes) - zero) * scale; }
  static QBENCH_INLINE Nibbles lowest(vint bits) { return {bits & 15}; }
#endif

  // From weight `at` of a run of `run` bytes that holds `run` low nibbles and then as many high ones.
  static QBENCH_INLINE Nibbles split(const uint8_t* bytes, int run, int at) {
    const vint both = widen_unsigned(bytes + at % run);
    return at < run ? lowest(both) : Nibbles{both >> 4};
  }
};

}  // namespace qbench::QBENCH_ISA
