// A decoder for each layout. It turns one row's share of a block of 256 columns into the left operand of `mma`.
//
// Lane t of a quad holds 8 of every 32 columns. `weights(j, a)` gives those of the j-th 32, as four pairs of 16-bit
// floats. No weight is rounded: a pair holds exact codes, and the scales follow in float32.
#pragma once
#include "instructions.h"

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

template <int N> struct alignas(4 * N) Words { u32 w[N]; };
template <int N> FN Words<N> read(const void* p) { return *(const Words<N>*)p; }
// Indexing registers by a variable would move them to memory.
template <int N> FN u32 chosen(const u32 (&words)[N], int i) {
  u32 word = words[0];
  FOR(k, N) if (k == i) word = words[k];
  return word;
}
FN u32 read_word(const void* p) { return read<1>(p).w[0]; }
// The word that starts `skip` bytes after an aligned one.
FN u32 read_word(const u8* p, u32 skip) { return __funnelshift_r(read_word(p), read_word(p + 4), 8 * skip); }

FN u32 twice(float value) { return to_pair<FLOAT16>(value, value); }
FN u32 multiplied(u32 a, u32 b) { return fma_pair<FLOAT16>(a, b, 0x80008000); }
FN u32 subtracted(u32 a, u32 b) { return fma_pair<FLOAT16>(b, FLOAT16 ? 0xBC00BC00 : 0xBF80BF80, a); }

#if !HOPPER
FN u32 e4m3_to_f16(u32 two) {
  const u32 codes = pick_bytes(two, 0, 0x4140), sizes = codes & 0x007F007F, nan = (sizes + 0x00010001) & 0x00800080;
  return fma_pair<true>((sizes | nan) << 7 | (codes << 8 & 0x80008000), 0x5C005C00, 0x80008000);
}
#endif

// 2^(byte - 127), and NaN for 255.
FN float e8m0(u32 byte) { return __uint_as_float(byte << 23 | (((byte + 1) & 0xFE) == 0 ? 0x400000 : 0)); }

// Where one row's block starts in each plane, in shared memory.
struct Block { const u8 *data, *scales, *zeros; int t; };

// The defaults suit integer codes. A byte b in the low half of a 16-bit float is the subnormal number b * 2^-133 in
// bfloat16 and b * 2^-24 in float16, so one mask decodes two codes. In bfloat16, x is raised to keep products in range.
struct Decoder {
  static constexpr int APART = 2;  // the distance between the two columns of a pair
  static constexpr int GROUP = 0;  // the columns that share a `scale`: 16, 32, or 0 for no such scale
  static constexpr bool BLOCK_SCALE = false, MINIMUMS = false;
  static constexpr float GAIN = FLOAT16 ? 0x1p24f : 0x1p69f;  // what the sums are multiplied by in the end
  // The power of two by which x is raised where it meets pair k of the j-th 32, in bfloat16.
  static FN int raise(int j, int k) { return 64; }
  static FN float row_scale(const u8* scales, const u8* third, int row, int height) { return 1; }
  FN float scale(int group) const { return 1; }
  FN float block_scale() const { return 1; }
  FN float minimum_scale() const { return 0; }
  FN u32 minimums() const { return 0; }
};

// The low or high nibbles of bytes 0 and 2. In bfloat16 a high one stays in place, and x is raised by 16 less.
FN u32 nibbles(u32 word, int high) { return FLOAT16 ? word >> 4 * high & 0x000F000F : word & 0x000F000F << 4 * high; }

struct PerChannel : Decoder {
  const u8* codes;
  FN PerChannel(Block b) : codes(b.data + 8 * b.t) {}
  static FN float row_scale(const u8* scales, const u8*, int row, int) { return ((const float*)scales)[row]; }
};

// E2M1 elements, as 16-bit floats whose exponents' upper bits are zero: 2^-126 or 2^-14 of their values.
struct FourBitFloats : Decoder {
  static constexpr int APART = 4;
  static constexpr float GAIN = FLOAT16 ? 0x1p14f : 0x1p62f;
  static FN void elements(u32 word, u32 (&a)[4]) {
    FOR(k, 4) {
      const u32 two = word >> k / 2 * 8 & 0x000F000F << k % 2 * 4;
      if (FLOAT16) a[k] = (two << (9 - k % 2 * 4) | two << (12 - k % 2 * 4)) & 0x8E008E00;
      else a[k] = two * (0x1040 >> k % 2 * 4) & 0x81C081C0;
    }
  }
};

namespace layouts {

struct q4_k : Decoder {
  static constexpr int GROUP = 32;
  static constexpr bool BLOCK_SCALE = true, MINIMUMS = true;
  const u8* codes;
  u32 halves, scales[2], mins;
  FN q4_k(Block b) : codes(b.data + 16 + 8 * b.t) {
    const Words<4> head = read<4>(b.data);
    const u32* h = head.w;
    halves = h[0], scales[0] = h[1] & 0x3F3F3F3F, scales[1] = (h[3] & 0x0F0F0F0F) | (h[1] >> 2 & 0x30303030);
    mins = pick_bytes(h[2] & 0x3F3F3F3F, (h[3] >> 4 & 0x0F0F0F0F) | (h[2] >> 2 & 0x30303030), 0x8180 + 0x202 * b.t);
  }
  static FN int raise(int j, int) { return 64 - j % 2 * 4; }
  FN void weights(int j, u32 (&a)[4]) const {
    const Words<2> v = read<2>(codes + j / 2 * 32);
    FOR(k, 4) a[k] = nibbles(v.w[k / 2] >> k % 2 * 8, j % 2);
  }
  FN float scale(int group) const { return u8(chosen(scales, group / 4) >> group % 4 * 8); }
  FN float block_scale() const { return from_f16(halves, 0); }
  FN float minimum_scale() const { return from_f16(halves, 1); }
  FN u32 minimums() const { return mins; }  // of groups 2t and 2t + 1
};

// Its blocks of 210 bytes start at any even address.
struct q6_k : Decoder {
  static constexpr int GROUP = 16;
  static constexpr bool BLOCK_SCALE = true;
  const u8 *start, *codes;
  u32 skip;
  FN q6_k(Block b) : skip(shared_address(b.data) & 2) { start = b.data - skip, codes = start + 4 * b.t; }
  FN void weights(int j, u32 (&a)[4]) const {
    FOR(h, 2) {
      const u32 low = read_word(codes + j / 4 * 64 + j % 2 * 32 + 16 * h, skip) >> (j & 2) * 2;
      const u32 high = read_word(codes + 128 + j / 4 * 32 + 16 * h, skip);
      const u32 four = (low & 0x0F0F0F0F) | ((j % 4 < 3 ? high << (4 - j % 4 * 2) : high >> 2) & 0xF0F0F0F0);
      FOR(k, 2) a[2 * h + k] = subtracted(four >> 8 * k & 0x003F003F, 0x00200020);
    }
  }
  FN float scale(int group) const { return (signed char)(read_word(start + 192 + group / 4 * 4, skip) >> group % 4 * 8); }
  FN float block_scale() const { return from_f16(read_word(start + 208) >> 8 * skip, 0); }
};

struct int4 : Decoder {
  static constexpr int APART = 4, GROUP = 32;
  const u8* codes;
  Words<4> scales;
  u32 zeros[2];  // of the even and the odd groups, as bytes
  FN int4(Block b) : codes(b.data + 4 * b.t), scales(read<4>(b.scales)) {
    FOR(i, 2) zeros[i] = read_word(b.zeros) >> 4 * i & 0x0F0F0F0F;
  }
  static FN int raise(int, int k) { return 64 - k % 2 * 4; }
  FN void weights(int j, u32 (&a)[4]) const {
    const u32 v = read_word(codes + j * 16), zero = pick_bytes(zeros[j % 2], 0, 0x4040 + j / 2 * 0x101);
    FOR(k, 4) a[k] = subtracted(nibbles(v >> k / 2 * 8, k % 2), FLOAT16 ? zero : zero << k % 2 * 4);
  }
  FN float scale(int group) const { return from_f16(chosen(scales.w, group / 2), group % 2); }
};

struct int8 : PerChannel {
  static constexpr int APART = 1;
  FN int8(Block b) : PerChannel(b) {}
  FN void weights(int j, u32 (&a)[4]) const {
    const Words<2> v = read<2>(codes + j * 32);
    FOR(k, 4) a[k] = subtracted(pick_bytes(v.w[k / 2] ^ 0x80808080, 0, 0x4140 + k % 2 * 0x202), 0x00800080);
  }
};

struct fp8 : PerChannel {
  static constexpr int APART = 1;
  static constexpr float GAIN = 1;
  FN fp8(Block b) : PerChannel(b) {}
  static FN int raise(int, int) { return 0; }
  FN void weights(int j, u32 (&a)[4]) const {
    const Words<2> v = read<2>(codes + j * 32);
    FOR(k, 4) {
      const u32 two = e4m3_to_f16(v.w[k / 2] >> k % 2 * 16);
      a[k] = FLOAT16 ? two : to_pair<false>(from_f16(two, 0), from_f16(two, 1));
    }
  }
};

struct mxfp4 : FourBitFloats {
  static constexpr int GROUP = 32;
  const u8* codes;
  Words<2> exponents;
  FN mxfp4(Block b) : codes(b.data + 4 * b.t), exponents(read<2>(b.scales)) {}
  FN void weights(int j, u32 (&a)[4]) const { elements(read_word(codes + j * 16), a); }
  FN float scale(int group) const { return e8m0(u8(chosen(exponents.w, group / 4) >> group % 4 * 8)); }
};

// A group is 16 bytes of elements and then its exponent.
struct mx4 : FourBitFloats {
  static constexpr int GROUP = 32;
  const u8 *start, *codes;
  FN mx4(Block b) : start(b.data), codes(b.data + 4 * b.t) {}
  FN void weights(int j, u32 (&a)[4]) const { elements(read_word(codes + j * 17 / 4 * 4, j % 4), a); }
  FN float scale(int group) const { return e8m0(start[group * 17 + 16]); }
};

// An element times its E4M3 scale has six significant bits, so the pairs can hold that product.
struct nvfp4 : FourBitFloats {
  static constexpr float GAIN = FLOAT16 ? 0x1p7f : 0x1p-2f;
  const u8* codes;
  u32 scales[4];  // this lane's, as float16
  FN nvfp4(Block b) : codes(b.data + 4 * b.t) {
    const Words<4> all = read<4>(b.scales);
    FOR(i, 4) scales[i] = e4m3_to_f16(pick_bytes(all.w[i], 0, 0x20 + b.t / 2 * 0x11));
  }
  static FN float row_scale(const u8*, const u8* third, int row, int height) { return ((const float*)third)[row / height]; }
  FN void weights(int j, u32 (&a)[4]) const {
    const u32 scale = twice(from_f16(scales[j / 2], j % 2) * (FLOAT16 ? 0x1p7f : 0x1p64f));
    elements(read_word(codes + j * 16), a);
    FOR(k, 4) a[k] = multiplied(a[k], scale);
  }
};

}  // namespace layouts
