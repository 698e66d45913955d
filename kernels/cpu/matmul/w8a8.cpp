// int8 weights times activations that are rounded to int8, summed exactly in int32.
//
// A block of rows meets a block of tokens in registers, with the columns in the lanes, so the weights are read as
// they are stored. `maddubs` is not used, as it saturates: without VNNI, both sides are widened to 16 bits.
#include "encode/along_rows.h"
#include "matmul/decoder.h"
#include "matmul/drivers.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;
using int4 = int32_t __attribute__((vector_size(16)));

// A way to multiply has the type of a token's `Code`, the columns in a step, `weights` to load a step of a row, and
// `add` to add its products with a token's. It takes each weight as kOffset more than it is.

#if defined(__AVX512F__)
struct Vnni {
  using Code = int8_t;
  static constexpr int kStep = 64, kOffset = 128;
  static QBENCH_INLINE vint weights(const uint8_t* p) { return load<vint>(p) ^ int32_t(0x80808080); }
  // Only this instruction needs VNNI, so the rest of the build does not assume it.
  static QBENCH_INLINE vint add(vint sum, vint weights, vint codes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
    return sum;
  }
};
#endif

struct Widened {
  using Code = int16_t;
  static constexpr int kStep = 2 * kLanes, kOffset = 0;
#if defined(__AVX512F__)
  static QBENCH_INLINE vint weights(const uint8_t* p) { return vint(_mm512_cvtepi8_epi16(load<__m256i>(p))); }
  static QBENCH_INLINE vint add(vint sum, vint a, vint b) {
    return sum + vint(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }
#elif defined(__AVX2__)
  static QBENCH_INLINE vint weights(const uint8_t* p) { return vint(_mm256_cvtepi8_epi16(load<__m128i>(p))); }
  static QBENCH_INLINE vint add(vint sum, vint a, vint b) {
    return sum + vint(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
#elif defined(__x86_64__)
  static QBENCH_INLINE vint weights(const uint8_t* p) {
    const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(p));
    return vint(_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8));
  }
  static QBENCH_INLINE vint add(vint sum, vint a, vint b) { return sum + vint(_mm_madd_epi16(__m128i(a), __m128i(b))); }
#else
  static QBENCH_INLINE vint weights(const uint8_t* p) { return vint(vmovl_s8(load<int8x8_t>(p))); }
  static QBENCH_INLINE vint add(vint sum, vint a, vint b) {
    const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
    return vint(vmlal_high_s16(vmlal_s16(int32x4_t(sum), vget_low_s16(left), vget_low_s16(right)), left, right));
  }
#endif
};

// As many tokens as leave registers for four rows of weights.
constexpr int kBlockTokens = kLanes == 16 ? 6 : 2;
// So many bytes of tokens stay in the L2 cache while the weights pass.
constexpr int64_t kPassBytes = 1 << 18;
constexpr int64_t kBandRows = 64;

// The sums of four vectors' lanes.
QBENCH_INLINE int4 totals(const vint (&v)[4]) {
#if defined(__AVX512F__)
  const auto pair = [](__m512i a, __m512i b) {
    return _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
  };
  const __m512i ab = pair(__m512i(v[0]), __m512i(v[1])), cd = pair(__m512i(v[2]), __m512i(v[3]));
  const __m512i all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
  const __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
  return int4(_mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1)));
#elif defined(__AVX2__)
  const __m256i all = _mm256_hadd_epi32(_mm256_hadd_epi32(__m256i(v[0]), __m256i(v[1])),
                                        _mm256_hadd_epi32(__m256i(v[2]), __m256i(v[3])));
  return int4(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  const auto lane = [&](int i) { return int4{v[0][i], v[1][i], v[2][i], v[3][i]}; };
  return lane(0) + lane(1) + lane(2) + lane(3);
#endif
}

struct Token {
  float scale;
  int32_t sum;  // of its codes
};

template <class Way>
struct Multiplier {
  using Code = typename Way::Code;
  static constexpr int kStep = Way::kStep;

  const Weight& weight;
  const Product& product;
  const float* given_scale;
  const int64_t steps;
  vfloat* const codes;  // [tokens][steps]
  Token* const tokens;

  // A row's last step ends with the row, so it overlaps the one before. The token has zeros there.
  QBENCH_INLINE int64_t overlap() const { return weight.cols < kStep ? 0 : steps * kStep - weight.cols; }

  void round_token(int64_t t) const {
    const int64_t cols = weight.cols, whole = cols / kStep * kStep;
    const float* x = product.x + t * cols;
    const vfloat peak = from_bits(splat(largest_lane(raise_peaks(vint{}, x, cols))));
    const vfloat scale = given_scale ? splat(*given_scale) : peak / 127.0f;
    Code* out = reinterpret_cast<Code*>(codes + t * steps);
    codes[(t + 1) * steps - 1] = vfloat{};
    vint sums[4] = {};
    for_each_vector(x, cols, [&](vfloat v, int64_t column, int count) {
      const vint rounded = nearest_integer(clamp(in_units(v, scale), -127, 127));
      Code narrow[kLanes];
      for (int i = 0; i < kLanes; ++i) narrow[i] = rounded[i];
      __builtin_memcpy(out + column + (column < whole ? 0 : overlap()), narrow, count * sizeof(Code));
      sums[0] += rounded;
    });
    tokens[t] = {not_finite(peak)[0] ? __builtin_nanf("") : scale[0], totals(sums)[0]};
  }

  // Four rows. Those past the last repeat it, and their results are dropped.
  struct Block {
    int64_t top, count;
    const uint8_t* rows[4];
    float4 scales, bias;
    uint8_t padded[4][kStep];  // for rows narrower than a step
  };

  void multiply_rows(int64_t top, int64_t first, int64_t end) const {
    Block block;
    block.top = top, block.count = min(4, weight.rows - top);
    QBENCH_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int64_t row = top + min(r, block.count - 1);
      block.rows[r] = weight.data.bytes + row * weight.cols;
      block.scales[r] = load<float>(weight.scales.bytes + 4 * row);
      // Adding -0 changes no bit.
      block.bias[r] = product.bias ? product.bias[row] : -0.0f;
      if (weight.cols >= kStep) continue;
      __builtin_memset(block.padded[r], 0, kStep);
      __builtin_memcpy(block.padded[r], block.rows[r], weight.cols);
      block.rows[r] = block.padded[r];
    }
    multiply_tokens<kBlockTokens>(block, first, end);
  }

  template <int kTokens>
  QBENCH_INLINE void multiply_tokens(const Block& block, int64_t first, int64_t end) const {
    for (; first + kTokens <= end; first += kTokens) multiply_block<kTokens>(block, first);
    if constexpr (kTokens > 1) multiply_tokens<kTokens - 1>(block, first, end);
  }

  template <int kTokens>
  void multiply_block(const Block& block, int64_t first) const {
    // Copies, which the compiler knows that no store changes.
    const int64_t cols = weight.cols, stride = weight.rows, count = block.count;
    const float4 scales = block.scales, bias = block.bias;
    const auto& rows = block.rows;
    const Token* const rounded = tokens + first;
    float* out = product.out + first * stride + block.top;

    const vfloat* x = codes + first * steps;
    const int64_t last = (steps - 1) * kStep - overlap();
    vint sums[kTokens][4] = {};
    for (int64_t i = 0, end = steps; i < end; ++i) {
      const int64_t at = min(i * kStep, last);
      // The next block's rows follow this one's, and are fetched in their order.
      prefetch<4 * kStep, Cache::l1>(uintptr_t(rows[3]) + cols + 4 * at);
      vint weights[4];
      QBENCH_UNROLL
      for (int r = 0; r < 4; ++r) weights[r] = Way::weights(rows[r] + at);
      QBENCH_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const vint token = vint(x[t * end + i]);
        QBENCH_UNROLL
        for (int r = 0; r < 4; ++r) sums[t][r] = Way::add(sums[t][r], weights[r], token);
      }
    }

    QBENCH_UNROLL
    for (int t = 0; t < kTokens; ++t, out += stride) {
      using uint4 = uint32_t __attribute__((vector_size(16)));
      const Token token = rounded[t];
      // With the offset a sum may have wrapped around, and taking the offset off wraps it back.
      const int4 exact = int4(uint4(totals(sums[t])) - uint32_t(token.sum) * Way::kOffset);
      const float4 result = __builtin_convertvector(exact, float4) * scales * token.scale + bias;
      if (count == 4) {
        store(out, result);
      } else {
        for (int r = 0; r < count; ++r) out[r] = result[r];
      }
    }
  }
};

template <class Way>
bool multiply(const Weight& weight, const Product& product, const float* scale) {
  const int64_t steps = ceil_div(weight.cols, Way::kStep), tokens = product.tokens;
  const Scratch codes(tokens * steps), facts(ceil_div(tokens * sizeof(Token), sizeof(vfloat)));
  if (!codes.vectors || !facts.vectors) return false;
  Token* const rounded = reinterpret_cast<Token*>(facts.vectors);
  const Multiplier<Way> multiplier{weight, product, scale, steps, codes.vectors, rounded};

#pragma omp parallel for schedule(static) if (tokens > 1 && worth_threads(tokens * weight.cols))
  for (int64_t t = 0; t < tokens; ++t) multiplier.round_token(t);

  const int64_t pass = ceil_div(kPassBytes, kBlockTokens * steps * sizeof(vfloat)) * kBlockTokens;
  const int64_t bands = ceil_div(weight.rows, kBandRows), tasks = ceil_div(tokens, pass) * bands;
#pragma omp parallel for schedule(guided) if (worth_threads(weight.rows * weight.cols, tokens))
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t first = task / bands * pass, begin = task % bands * kBandRows;
    for (int64_t top = begin; top < min(begin + kBandRows, weight.rows); top += 4) {
      multiplier.multiply_rows(top, first, min(first + pass, tokens));
    }
  }
  return true;
}

}  // namespace

bool linear_w8a8(const Weight& weight, const Product& product, const float* scale) {
  if (weight.rows == 0 || product.tokens == 0) return true;
#if defined(__AVX512F__)
  if (weight.cols >= Vnni::kStep && __builtin_cpu_supports("avx512vnni")) return multiply<Vnni>(weight, product, scale);
#endif
  return multiply<Widened>(weight, product, scale);
}

}  // namespace qbench::QBENCH_ISA
