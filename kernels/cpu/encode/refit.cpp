// Lowers a GGML block's weighted error, starting from the reference encoder's scales.
//
// The reference fits each sub-block in floats and then rounds its scales. Here only scales that can be stored are
// tried, each by the error that it really leaves, and the units are then solved for by least squares.
// Every float32 operation, and the order of every sum, decides bytes. The twin is reference/refit.py.
#include "refit.h"

#include "tiles.h"
#include "uneven.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

constexpr int kRounds = 3;
constexpr float kDepthsInStep = 6;  // a lone sub-block's depth moves by a step over this
constexpr float kMargin = 1 - 0x1p-10f;  // far more than these float32 sums can be off by

// v in float16, or `otherwise` where that would not be finite.
QBENCH_INLINE vfloat storable(vfloat v, vfloat otherwise) {
  return magnitude(v) <= 65504.0f ? from_half(to_half(v)) : otherwise;
}

QBENCH_INLINE vfloat whole_within(vfloat v, float low, float high) {
  return lesser(greater(v, splat(low)), splat(high)) + 0x1.8p23f - 0x1.8p23f;
}

struct Fields {
  vfloat unit, depth_unit, rest[2 * kMostSubBlocks];
};

template <int N, bool Uneven>
class Refit {
 public:
  Fields fields;

  Refit(const RefitType& type, const Levels* levels, const vfloat* x, const vfloat* weights)
      : type_(type), levels_(levels), x_(x), weights_(weights) {}

  void run() {
    for (int round = 0; round < kRounds; ++round) {
      for (int sub = 0; sub < type_.count; ++sub) sweep(sub, round == 0);
      solve_units();
    }
  }

  vfloat miss(int i) const {
    const int sub = i / N;
    return step(sub) * level((x_[i] + drop(sub)) * reciprocal(step(sub))) - drop(sub) - x_[i];
  }

  vint code(int i) const {
    const vfloat position = (x_[i] + drop(i / N)) * reciprocal(step(i / N));
    if constexpr (Uneven) return levels_->code(position);
    return truncate_to_int(level(position) - type_.lowest);
  }

 private:
  vfloat& scale(int sub) { return fields.rest[sub]; }
  vfloat& depth(int sub) { return fields.rest[type_.count + sub]; }
  vfloat step(int sub) const { return fields.unit * fields.rest[sub]; }
  vfloat drop(int sub) const { return fields.depth_unit * fields.rest[type_.count + sub]; }

  QBENCH_INLINE vfloat level(vfloat position) const {
    if constexpr (Uneven) return levels_->value(position);
    return whole_within(position, type_.lowest, type_.highest);
  }

  QBENCH_INLINE vfloat error(int sub, vfloat step, vfloat drop) const {
    const vfloat gain = reciprocal(step);
    vfloat sum{};
#pragma GCC unroll 8
    for (int i = sub * N; i < sub * N + N; ++i) {
      const vfloat raised = x_[i] + drop, miss = step * level(raised * gain) - raised;
      sum += weights_[i] * miss * miss;
    }
    return sum;
  }

  vfloat block_error() const {
    vfloat sum{};
    for (int sub = 0; sub < type_.count; ++sub) sum += error(sub, step(sub), drop(sub));
    return sum;
  }

  // Tries the neighbours of one sub-block's scale and depth; or, where it is the whole block, of the units.
  void sweep(int sub, bool wide) {
    const bool alone = type_.count == 1;
    vfloat &size = alone ? fields.unit : scale(sub), &offset = alone ? fields.depth_unit : depth(sub);
    const vfloat first_size = size, first_offset = offset, first_step = step(sub);
    const vfloat size_unit = alone ? splat(1.0f) : fields.unit, offset_unit = alone ? splat(1.0f) : fields.depth_unit;
    const int reach = wide ? type_.scale_reach : 1, depth_reach = wide ? type_.depth_reach : type_.affine;
    vfloat least = error(sub, first_step, drop(sub));
    // Signed levels are lopsided, so the mirrored grid is another one.
    for (int side = 0; side <= (wide && !type_.affine); ++side) {
      const vfloat start = side ? -first_size : first_size;
      for (int k = -reach; k <= reach; ++k) {
        const vfloat new_size = alone ? storable(start * (1.0f + type_.fineness * k), first_size)
                                      : whole_within(start + float(k), type_.least_scale, type_.top_scale);
        const vfloat new_step = size_unit * new_size;
        // The grid widens about its middle.
        const vfloat growth = (new_step - first_step) * (0.5f * type_.highest);
        const vfloat centred = first_offset + growth * reciprocal(offset_unit);
        for (int j = -depth_reach; j <= depth_reach; ++j) {
          const vfloat new_offset = !type_.affine ? first_offset
                                    : alone       ? storable(centred + new_step * (j / kDepthsInStep), first_offset)
                                                  : whole_within(centred + float(j), 0, type_.top_scale);
          const vfloat trial = error(sub, new_step, offset_unit * new_offset);
          const auto better = trial < least;
          least = better ? trial : least;
          size = better ? new_size : size;
          offset = better ? new_offset : offset;
        }
      }
    }
  }

  // Least squares for x ~ unit * a - depth_unit * b, with the codes, scales and depths held.
  void solve_units() {
    vfloat aa{}, ab{}, bb{}, ax{}, bx{};
    for (int sub = 0; sub < type_.count; ++sub) {
      const vfloat gain = reciprocal(step(sub)), lowered = drop(sub), b = depth(sub);
      for (int i = sub * N; i < sub * N + N; ++i) {
        const vfloat a = scale(sub) * level((x_[i] + lowered) * gain), wa = weights_[i] * a, wb = weights_[i] * b;
        aa += wa * a;
        ab += wa * b;
        bb += wb * b;
        ax += wa * x_[i];
        bx += wb * x_[i];
      }
    }
    const vfloat unit = fields.unit, depth_unit = fields.depth_unit, before = block_error();
    if (type_.affine) {
      const vfloat determinant = aa * bb - ab * ab;
      fields.unit = storable((ax * bb - bx * ab) / determinant, unit);
      fields.depth_unit = storable((ax * ab - bx * aa) / determinant, depth_unit);
    } else {
      fields.unit = storable(ax / aa, unit);
    }
    const auto better = block_error() < before;
    fields.unit = better ? fields.unit : unit;
    fields.depth_unit = better ? fields.depth_unit : depth_unit;
  }

  const RefitType& type_;
  const Levels* levels_;
  const vfloat *x_, *weights_;
};

template <int N, bool Uneven>
void refit_blocks(const RefitJob& job, const Levels* levels) {
  const int width = N * job.type.count, field_count = 2 + 2 * job.type.count;
  EncodeJob earlier = job.input, fields = job.input;
  earlier.weight = job.earlier;
  fields.weight = job.fields;
  fields.cols = job.input.cols / width * field_count;
  const OutputPlane field_plane{reinterpret_cast<uint8_t*>(job.fields), 4 * fields.cols};

  for_each_tile(job.input, width, [&](Tile& tile, int64_t begin, int64_t end) {
    Tile earlier_tile(earlier, tile.first_row()), field_tile(fields, tile.first_row());
    vfloat x[N * kMostSubBlocks], values[N * kMostSubBlocks], weights[N * kMostSubBlocks], plain[N * kMostSubBlocks];
    for (int64_t column = begin; column < end; column += width) {
      const int64_t block = column / width;
      tile.read(column, width, x);
      earlier_tile.read(column, width, values);
      // Only ratios matter, and at this size no product leaves float32's range.
      const float* importance = job.input.importance ? job.input.importance + column : nullptr;
      float peak = 0;
      for (int i = 0; importance && i < width; ++i) peak = importance[i] > peak ? importance[i] : peak;
      // The search also favours large values, as ggml's does: clipping them costs more KL than their error says.
      const vfloat variance = 2.0f * add_squares(x, width) / float(width);
      for (int i = 0; i < width; ++i) {
        plain[i] = splat(peak > 0 ? importance[i] / peak : 1.0f);
        weights[i] = plain[i] * root(variance + x[i] * x[i]);
      }

      Refit<N, Uneven> search(job.type, levels, x, weights);
      vfloat stored[2 + 2 * kMostSubBlocks]{};
      field_tile.read(block * field_count, field_count, stored);
      search.fields = load<Fields>(stored);
      search.run();

      vfloat before{}, after{};
      for (int i = 0; i < width; ++i) {
        const vfloat old_miss = values[i] - x[i], miss = search.miss(i);
        before += plain[i] * old_miss * old_miss;
        after += plain[i] * miss * miss;
      }
      const vint better = (after < kMargin * before) & 1;
      vint words[N * kMostSubBlocks / 4]{};
      for (int i = 0; i < width; ++i) words[i / 4] |= vint(vuint(search.code(i)) << (i % 4 * 8));
      tile.write(job.input.data, column, words, width);
      __builtin_memcpy(words, &search.fields, sizeof(Fields));
      tile.write(field_plane, 4 * block * field_count, words, 4 * field_count);
      tile.write(job.better, block, &better, 1);
    }
  });
}

}  // namespace

void refit(const RefitJob& job) {
  if (job.input.levels) {
    const Levels levels(job.input.levels);
    refit_blocks<32, true>(job, &levels);
  } else {
    (job.type.size == 16 ? refit_blocks<16, false> : refit_blocks<32, false>)(job, nullptr);
  }
}

}  // namespace qbench::QBENCH_ISA
