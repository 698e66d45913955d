// One token against codes of two to six bits: activations become 24-bit integers, and are multiplied a byte at a time.
// One instruction then takes four times the weights that a float32 one does, and no weight is converted to a float.
//
// A step is 256 weights in 16 lanes. A lane's 16 weights share a scale, and its 16 activations share a unit. A layout's
// `Codes` is made from (row, step, part), and has:
//
//   column(lane, j)            where in the step a lane's weight j lies
//   codes<v>()                 weights 4v to 4v + 3 of each lane, as unsigned bytes of at most kLargest
//   Field::factor(lane)        what `codes` has multiplied a lane's by, which `total` and `unit` allow for
//   scaled(dot, total, unit)   each lane's result, from its sum of code * integer and its sum of integers
//   kUnit                      a factor that `scaled` leaves out, and that `unit` includes
//   kBytes                     the data plane's bytes in a step
//   Tail                       the decoder for what follows a row's last whole step, or void
#include "matmul/drivers.h"

#if defined(__AVX2__)
#include "matmul/codes_32.h"
#include "matmul/codes_k.h"
#include "matmul/sweep.h"

namespace qbench::QBENCH_ISA {
namespace {

// The activations of one part of a step.
struct Digits {
  vint bytes[3][4];  // lowest first
  vfloat total, unit;
};

template <class T>
constexpr bool kIsVoid = false;
template <>
constexpr bool kIsVoid<void> = true;

QBENCH_INLINE vint size_bits(vfloat v) { return vint(v) & 0x7FFFFFFF; }

QBENCH_INLINE float sum_of(vfloat v) {
  const float4 four = fold(v);
  return (four[0] + four[1]) + (four[2] + four[3]);
}

// Returns the lanes' largest sizes.
template <class Codes>
QBENCH_INLINE vfloat to_digits(const float* x, int part, Digits& out) {
  static constexpr PerLane starts = [](int lane) { return Codes::column(lane, 0); };
  constexpr int kApart = Codes::column(0, 1);
  vfloat values[16];
  // Shuffles sort the activations several times faster than a gather would.
  QBENCH_UNROLL
  for (int first = 0; first < 16; first += kLanes) {
    vfloat square[kLanes];
    QBENCH_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const int start = starts.values[kLanes * part + lane] + Codes::column(0, first);
      if constexpr (kApart == 1) {
        square[lane] = load<vfloat>(x + start);
      } else {
        const float* both = x + (start & ~1);
        square[lane] = every_other(load<vfloat>(both), load<vfloat>(both + kLanes), Codes::column(lane, first) % 2);
      }
    }
    transpose(square);
    QBENCH_UNROLL
    for (int j = 0; j < kLanes; ++j) values[first + j] = square[j];
  }

  // The floor keeps the unit a normal number.
  vint largest = vint(splat(0x1p-72f));
  for (const vfloat& value : values) largest = larger(largest, size_bits(value));
  constexpr float kLimit = 127 << 16;
  const vfloat per_unit = kLimit / vfloat(largest);

  vint total{};
  vuint bytes[3][4] = {};
  QBENCH_UNROLL
  for (int j = 0; j < 16; ++j) {
    const vint whole = round_to_int(values[j] * per_unit);
    total += whole;
    // Adding 128 to each byte settles the borrows of negative digits, and flipping its top bit takes the 128 off.
    const vuint digits = (vuint(whole) + 0x808080) ^ 0x808080;
    QBENCH_UNROLL
    for (int d = 0; d < 3; ++d) bytes[d][j / 4] |= (digits >> 8 * d & 255) << j % 4 * 8;
  }
  __builtin_memcpy(out.bytes, bytes, sizeof bytes);
  static constexpr PerLane factors = [](int lane) { return Codes::Field::factor(lane); };
  const vfloat factor = to_float(vint(factors[part]));
  out.total = to_float(total) * factor;
  out.unit = Codes::kUnit / (per_unit * factor);
  return vfloat(largest);
}

// An activation is rounded by at most 2^-24 of its lane's largest. That is noise beside the largest's own product, but
// not beside the others' if the largest meets a zero weight. So most activations must stand well clear of it.
bool survives_rounding(const float* x, int64_t count, float typical_largest) {
  // NaN and infinity fail here too.
  if (!(typical_largest > 0x1p-40f && typical_largest < 0x1p40f)) return false;
  const vint floor = vint(splat(typical_largest / 512));
  vint balance{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const vint size = size_bits(load<vfloat>(x + at));
    // A comparison gives -1 where it holds. Zeros are exact, and count for neither side.
    balance += ((size < floor) & (size != 0)) - (size >= floor);
  }
  return sum_of(to_float(balance)) > 0;
}

template <class Codes>
bool arrange(const float* x, int64_t cols, vfloat* out) {
  const int64_t steps = cols / kSpan;
  vfloat squares{};
  for (int64_t i = 0; i < steps * kParts; ++i) {
    const vfloat largest = to_digits<Codes>(x + i / kParts * kSpan, i % kParts, reinterpret_cast<Digits*>(out)[i]);
    squares += largest * largest;
  }
  if constexpr (!kIsVoid<typename Codes::Tail>) {
    out += steps * kParts * (sizeof(Digits) / sizeof(vfloat));
    for (int64_t at = steps * kSpan; at < cols; at += kLanes) *out++ = Codes::Tail::to_lane_order(load<vfloat>(x + at));
  }
  return survives_rounding(x, steps * kSpan, __builtin_sqrtf(sum_of(squares) / (16 * steps)));
}

// Enough rows to hide the latency of VNNI, and few enough to leave registers free.
constexpr int kRowsAtOnce = kLanes == 16 ? 2 : 1;

template <class Codes>
QBENCH_INLINE void multiply_part(const Row* rows, int64_t i, int part, const Digits& x, vfloat* sums) {
  vuint codes[kRowsAtOnce][4];
  QBENCH_UNROLL
  for (int r = 0; r < kRowsAtOnce; ++r) {
    const Codes row(rows[r], i, part);
    codes[r][0] = row.template codes<0>();
    codes[r][1] = row.template codes<1>();
    codes[r][2] = row.template codes<2>();
    codes[r][3] = row.template codes<3>();
  }
  vfloat dots[kRowsAtOnce];
  multiply_codes<Codes::kLargest>(codes, x.bytes, dots);
  QBENCH_UNROLL
  for (int r = 0; r < kRowsAtOnce; ++r) sums[r] += Codes(rows[r], i, part).scaled(dots[r], x.total, x.unit);
}

template <int kBytes>
QBENCH_INLINE void prefetch_rows(const Row (&rows)[kDotRows], int64_t i, int64_t steps) {
  // A wide token's digits come from L2 for each row. They need the L1 cache's few miss buffers, which a weight's line
  // would hold for a whole trip to memory.
  if (steps > 8) {
    QBENCH_UNROLL
    for (const Row& row : rows) {
      prefetch_step<kBytes, Cache::l2>(row, i, 2560);
      prefetch_step<kBytes>(row, i, 256);
    }
  } else {
    QBENCH_UNROLL
    for (const Row& row : rows) prefetch_step<kBytes>(row, i);
  }
}

// What follows the last whole step is multiplied as floats.
template <class Tail>
QBENCH_INLINE void multiply_tail(const Row (&rows)[kDotRows], int64_t cols, const vfloat* x, vfloat* sums) {
  for (int64_t block = cols / kSpan * 8; block < cols / 32; ++block, x += 32 / kLanes) {
    QBENCH_UNROLL
    for (int r = 0; r < kDotRows; ++r) {
      prefetch_step<Tail::kBytes>(rows[r], block);
      Tail decoder;
      decoder.open(rows[r], block);
      QBENCH_UNROLL
      for (int v = 0; v < 32 / kLanes; ++v) sums[r] += decoder.get(v) * x[v];
    }
  }
}

template <class Codes>
void dot(const Weight& weight, const Band& band, const vfloat* arranged) {
  sweep<1>(weight, band, [arranged, cols = weight.cols](auto row, float4* out) {
    // Sums start again from zero after this many steps, which keeps rounding error from growing with the width.
    constexpr int kSumSteps = 256;
    const Row rows[kDotRows] = {row(0), row(1), row(2), row(3)};
    const Digits* x = reinterpret_cast<const Digits*>(arranged);
    const int64_t steps = cols / kSpan;

    for (int64_t i = 0; i < steps;) {
      vfloat sums[kDotRows] = {};
      for (const int64_t end = min(i + kSumSteps, steps); i < end; ++i, x += kParts) {
        prefetch_rows<Codes::kBytes>(rows, i, steps);
        QBENCH_UNROLL
        for (int r = 0; r < kDotRows; r += kRowsAtOnce) {
          QBENCH_UNROLL
          for (int part = 0; part < kParts; ++part) multiply_part<Codes>(rows + r, i, part, x[part], sums + r);
        }
      }
      if constexpr (!kIsVoid<typename Codes::Tail>) {
        if (i == steps) multiply_tail<typename Codes::Tail>(rows, cols, reinterpret_cast<const vfloat*>(x), sums);
      }
      *out += sum_lanes(fold(sums[0]), fold(sums[1]), fold(sums[2]), fold(sums[3]));
    }
  });
}

template <class Codes>
constexpr IntegerRoutines kRoutines = {arrange<Codes>, dot<Codes>};

}  // namespace

const IntegerRoutines* integer_routines_for(const Weight& weight) {
  if (weight.cols < kSpan || !has_byte_products()) return nullptr;
  switch (weight.kind) {
    case Kind::int4: return weight.block == 32 ? &kRoutines<Int4Codes> : nullptr;
    case Kind::mxfp4: return &kRoutines<MxCodes<false>>;
    case Kind::mx4: return weight.block == 32 && weight.cols % 32 == 0 ? &kRoutines<MxCodes<true>> : nullptr;
#if !defined(__AVX512F__)  // where a table of floats fits in one register
    case Kind::ggml_mxfp4: return &kRoutines<GgmlMxCodes>;
#endif
    case Kind::q4_0: return &kRoutines<Q4Codes<false>>;
    case Kind::q4_1: return &kRoutines<Q4Codes<true>>;
    case Kind::q5_0: return &kRoutines<Q5Codes<false>>;
    case Kind::q5_1: return &kRoutines<Q5Codes<true>>;
    case Kind::q2_k: return &kRoutines<Q2_KCodes>;
    case Kind::q3_k: return &kRoutines<Q3_KCodes>;
    case Kind::q4_k: return &kRoutines<SixBitScaleCodes<false>>;
    case Kind::q5_k: return &kRoutines<SixBitScaleCodes<true>>;
    case Kind::q6_k: return &kRoutines<Q6_KCodes>;
    case Kind::tq2_0: return &kRoutines<TQ2_0Codes>;
    default: return nullptr;
  }
}

}  // namespace qbench::QBENCH_ISA

#else

namespace qbench::QBENCH_ISA {
const IntegerRoutines* integer_routines_for(const Weight&) { return nullptr; }
}  // namespace qbench::QBENCH_ISA

#endif
