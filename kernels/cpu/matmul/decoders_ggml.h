// GGML's block types. Each comment lists a block's fields in order, with their sizes in bytes.
#pragma once

#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

// scale 2, codes 32
struct Q8_0 : Decoder {
  static constexpr int kStep = 32, kBytes = 34;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }
  QBENCH_INLINE vfloat get(int v) const { return to_float(widen_signed(block + 2 + kLanes * v)) * splat_half(block); }
};

// scale 2, offset 2 (q4_1 only), nibbles 16
template <bool kOffset>
struct Q4 : Decoder {
  static constexpr int kStep = 32, kBytes = kOffset ? 20 : 18;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat get(int v) const {
    const Nibbles codes = Nibbles::split(block + kBytes - 16, 16, kLanes * v);
    return kOffset ? codes.affine(splat_half(block), splat_half(block + 2))
                   : codes.centred(splat(8.0f), splat_half(block));
  }
};

// For each group of kLanes fifth bits, what they add to their codes.
template <int kBias>
struct FifthBits {
  alignas(64) int32_t values[1 << kLanes % 16][kLanes] = {};

  constexpr FifthBits() {
    for (int bits = 0; bits < 1 << kLanes % 16; ++bits) {
      for (int lane = 0; lane < kLanes; ++lane) values[bits][lane] = (bits >> lane & 1) * 16 - kBias;
    }
  }
};

// scale 2, offset 2 (q5_1 only), fifth bits 4, nibbles 16
template <bool kOffset>
struct Q5 : Decoder {
  static constexpr int kStep = 32, kBytes = kOffset ? 24 : 22, kBias = kOffset ? 0 : 16;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) { block = row.data + kBytes * i; }

  QBENCH_INLINE vfloat scaled(vfloat codes) const {
    const vfloat values = codes * splat_half(block);
    return kOffset ? values + splat_half(block + 2) : values;
  }

  QBENCH_INLINE vfloat get(int v) const {
    const vint low = Nibbles::split(block + kBytes - 16, 16, kLanes * v).codes;
    const uint8_t* fifth = block + kBytes - 20 + kLanes * v / 8;
#if defined(__AVX512F__)
    // Left to itself, GCC loads a mask by way of an integer register.
    __mmask16 set;
    asm("kmovw %1, %0" : "=k"(set) : "m"(*reinterpret_cast<const uint8_t(*)[2]>(fifth)));
    const vfloat clear = look_up(to_float(lane_index() - kBias), low);
    return scaled(_mm512_mask_add_ps(clear, set, clear, splat(16.0f)));
#else
    static constexpr FifthBits<kBias> table;
    return scaled(to_float(low + load<vint>(table.values[*fifth >> kLanes * v % 8 & ((1 << kLanes) - 1)])));
#endif
  }
};

// The k-quants: 256 weights in sub-blocks, whose small integer scales are multiplied out once for each block.

constexpr uint64_t kEachByte = 0x0101010101010101;

// out[i] = scale * signed byte i
QBENCH_INLINE void scale_eight(float* out, uint64_t bytes, const uint8_t* half) {
#if defined(__AVX2__)
  store(out, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes))) * half_at(half));
#else
  const uint32_t first = uint32_t(bytes), second = bytes >> 32;
  store(out, to_float(widen_signed(&first)) * splat_half(half));
  store(out + 4, to_float(widen_signed(&second)) * splat_half(half));
#endif
}

// Codes that are split over two fields are joined as bytes, where one operation covers four times the weights.
constexpr int kJoinBytes = kLanes == 4 ? 16 : 32;
using vbyte = uint8_t __attribute__((vector_size(kJoinBytes)));

// The `width` bits at `from` in each byte, moved to `to`.
QBENCH_INLINE vbyte field(const uint8_t* bytes, int from, int width, int to = 0) {
  // x86 has no byte shifts. The mask removes what a wider shift carries across.
  using vword = uint16_t __attribute__((vector_size(kJoinBytes)));
  const vword words = load<vword>(bytes);
  const uint8_t mask = ((1 << width) - 1) << to;
  return vbyte(from > to ? words >> (from - to) : words << (to - from)) & mask;
}

// Signed codes in sub-blocks of 16, as q3_k and q6_k unpack to.
struct SignedCodes : Decoder {
  static constexpr int kStep = 256;
  alignas(64) int8_t codes[256];
  float scales[16];

  QBENCH_INLINE vfloat get(int v) const { return to_float(widen_signed(codes + kLanes * v)) * scales[kLanes * v / 16]; }
};

// scales and minimums 16, two-bit codes 64, scale 2, minimums' scale 2
struct Q2_K : Decoder {
  static constexpr int kStep = 256, kBytes = 84;
  alignas(64) float scales[16], mins[16];
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    block = row.data + kBytes * i;
    QBENCH_UNROLL
    for (int at = 0; at < 16; at += kLanes) {
      const vint both = widen_unsigned(block + at);
      store(scales + at, to_float(both & 15) * splat_half(block + 80));
      store(mins + at, to_float(both >> 4) * splat_half(block + 82));
    }
    keep_in_memory(scales);
    keep_in_memory(mins);
  }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v, shift = at / 32 % 4 * 2;
    const vint bytes = widen_unsigned(block + 16 + at / 128 * 32 + at % 32);
#if defined(__AVX512F__)
    const vfloat codes = look_up(to_float(lane_index() >> shift % 4 & 3), bytes >> (shift & 4));
#elif defined(__AVX2__)
    const vfloat codes = _mm256_permutevar_ps(to_float(lane_index() & 3), __m256i(bytes >> shift));
#else
    const vfloat codes = to_float(bytes >> shift & 3);
#endif
    return codes * scales[at / 16] - mins[at / 16];
  }
};

// third bits 32, two-bit codes 64, scales' low nibbles 8, scales' high bits 4, scale 2
struct Q3_K : SignedCodes {
  static constexpr int kBytes = 110;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    const uint8_t* block = row.data + kBytes * i;
    const uint64_t low = load<uint64_t>(block + 96), word = load<uint32_t>(block + 104), high = word | word >> 2 << 32;
    QBENCH_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint64_t biased = (low >> 4 * half & 15 * kEachByte) | (high >> 4 * half & 3 * kEachByte) << 4;
      // Subtracts 32 from each byte, without borrowing from its neighbour.
      scale_eight(scales + 8 * half, (biased + 96 * kEachByte) ^ 128 * kEachByte, block + 108);
    }
    QBENCH_UNROLL
    for (int at = 0; at < 256; at += kJoinBytes) {
      const vbyte two = field(block + 32 + at / 128 * 32 + at % 32, at / 32 % 4 * 2, 2);
      store(codes + at, (two | field(block + at % 32, at / 32, 1, 2)) - 4);
    }
    keep_in_memory(codes);
    keep_in_memory(scales);
  }
};

// The first 16 bytes of q4_k and q5_k: scale 2, minimums' scale 2, eight six-bit scales and as many minimums 12.
struct SixBitScales : Decoder {
  static constexpr int kStep = 256;
  alignas(64) float scales[8], mins[8];

  QBENCH_INLINE void open_scales(const uint8_t* block) {
    const uint32_t shared = load<uint32_t>(block + 12);
    QBENCH_UNROLL
    for (int which = 0; which < 2; ++which) {
      const uint32_t own = load<uint32_t>(block + 4 + 4 * which);
      const uint64_t last = (shared >> 4 * which & 0x0F0F0F0F) | (own >> 2 & 0x30303030);
      scale_eight(which ? mins : scales, (own & 0x3F3F3F3F) | last << 32, block + 2 * which);
    }
    keep_in_memory(scales);
    keep_in_memory(mins);
  }
};

// scales 16, nibbles 128
struct Q4_K : SixBitScales {
  static constexpr int kBytes = 144;
  const uint8_t* block;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    block = row.data + kBytes * i;
    open_scales(block);
  }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v;
    return Nibbles::split(block + 16 + at / 64 * 32, 32, at % 64).affine(splat(scales[at / 32]), -splat(mins[at / 32]));
  }
};

// scales 16, fifth bits 32, nibbles 128
struct Q5_K : SixBitScales {
  static constexpr int kBytes = 176;
  alignas(64) uint8_t codes[256];

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    const uint8_t* block = row.data + kBytes * i;
    open_scales(block);
    QBENCH_UNROLL
    for (int at = 0; at < 256; at += kJoinBytes) {
      const vbyte four = field(block + 48 + at / 64 * 32 + at % 32, at / 32 % 2 * 4, 4);
      store(codes + at, four | field(block + 16 + at % 32, at / 32, 1, 4));
    }
    keep_in_memory(codes);
  }

  QBENCH_INLINE vfloat get(int v) const {
    const int at = kLanes * v;
    return to_float(widen_unsigned(codes + at)) * scales[at / 32] - mins[at / 32];
  }
};

// nibbles 128, two high bits 64, signed scales 16, scale 2
struct Q6_K : SignedCodes {
  static constexpr int kBytes = 210;

  QBENCH_INLINE void open(const Row& row, int64_t i) {
    const uint8_t* block = row.data + kBytes * i;
    QBENCH_UNROLL
    for (int at = 0; at < 16; at += kLanes) {
      store(scales + at, to_float(widen_signed(block + 192 + at)) * splat_half(block + 208));
    }
    QBENCH_UNROLL
    for (int at = 0; at < 256; at += kJoinBytes) {
      const vbyte four = field(block + at / 128 * 64 + at % 64, at / 64 % 2 * 4, 4);
      store(codes + at, (four | field(block + 128 + at / 128 * 32 + at % 32, at / 32 % 4 * 2, 2, 4)) - 32);
    }
    keep_in_memory(codes);
    keep_in_memory(scales);
  }
};

}  // namespace qbench::QBENCH_ISA
