// The 4-bit formats with a scale for each group: int4, mxfp4 and mx4. Each lane holds one group.
#include "tiles.h"

namespace qbench::QBENCH_ISA {
namespace {

using namespace encoding;

// A group of any even size, held a piece at a time.
class Group {
 public:
  vfloat low{}, high{};  // widened to hold 0

  Group(Tile& tile, int64_t column, int64_t size) : tile_(tile), column_(column), size_(size) {
    for (int64_t at = 0; at < size; at += kPiece) {
      tile.read(column + at, piece_size(at), x_);
      const Extent range = extent(x_, piece_size(at));
      low = lesser(range.low, low);
      high = greater(range.high, high);
    }
  }

  vfloat peak() const { return greater(-low, high); }

  // Stores code(value) for each value, the first of a pair in the low nibble.
  template <class Code>
  void write_nibbles(OutputPlane plane, int64_t offset, Code code) {
    for (int64_t at = 0; at < size_; at += kPiece) {
      const int count = piece_size(at);
      if (size_ > kPiece) tile_.read(column_ + at, count, x_);
      const auto write_word = [&](int first, int nibbles) {
        vint word{};
        for (int i = 0; i < nibbles; ++i) word |= code(x_[first + i]) << (4 * i);
        tile_.write(plane, offset + (at + first) / 2, &word, nibbles / 2);
      };
      int first = 0;
      for (; first + 8 <= count; first += 8) write_word(first, 8);
      for (; first < count; first += 2) write_word(first, 2);
    }
  }

 private:
  static constexpr int kPiece = 128;

  int piece_size(int64_t at) const { return size_ - at < kPiece ? int(size_ - at) : kPiece; }

  vfloat x_[kPiece];
  Tile& tile_;
  int64_t column_, size_;
};

vint to_e2m1(vfloat v) { return small_float<2, 1, 7>(v); }

// 1 / 2^(exponent - 127), for exponent bytes up to 253.
vfloat inverse_scale(vint exponent) { return from_bits((254 - exponent) << 23); }

// FBGEMM rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
int mx4_exponent(float peak, Rounding rounding) {
  constexpr int kTop = 252;
  if (peak == 0) return 0;
  if (rounding == Rounding::even) peak = bit_cast<float>(bit_cast<uint32_t>(peak) + (1u << 21) - 1);
  if (!(peak < __builtin_inff())) return kTop;
  const float log = float(__builtin_log2(peak));
  const float power = rounding == Rounding::ceil      ? __builtin_ceilf(log)
                      : rounding == Rounding::nearest ? __builtin_floorf(log + 0.5f)
                                                      : __builtin_floorf(log);
  const int exponent = int(power) - 2 + 127;
  return exponent < 0 ? 0 : exponent > kTop ? kTop : exponent;
}

}  // namespace

bool encode_int4(const EncodeJob& job) {
  // Two groups share a byte of zero points, so they belong to one task.
  return for_each_tile(job, 2 * job.group, [&](Tile& tile, int64_t begin, int64_t end) {
    vint zeros{};
    for (int64_t index = begin / job.group; index < end / job.group; ++index) {
      Group group(tile, index * job.group, job.group);
      const vint stored = to_half((group.high - group.low) / 15.0f);
      const vfloat scale = from_half(stored), zero = clamp(nearest(in_units(-group.low, scale)), 0, 15);
      group.write_nibbles(job.data, index * job.group / 2, [&](vfloat value) {
        return truncate_to_int(clamp(nearest(in_units(value, scale)) + zero, 0, 15));
      });
      zeros = index % 2 ? zeros | truncate_to_int(zero) << 4 : truncate_to_int(zero);
      tile.write(job.scales, 2 * index, &stored, 2);
      tile.write(job.zeros, index / 2, &zeros, 1);
      tile.faults |= is_half_infinite(stored);
    }
  });
}

bool encode_mxfp4(const EncodeJob& job) {
  return for_each_tile(job, 32, [&](Tile& tile, int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += 32) {
      Group group(tile, column, 32);
      const vint exponent = at_least((bits_of(group.peak()) >> 23) - 2, 0);
      // torchao never divides by less than 2^-126, even where it stores 2^-127.
      const vfloat gain = inverse_scale(at_least(exponent, 1));
      group.write_nibbles(job.data, column / 2, [&](vfloat value) { return to_e2m1(value * gain); });
      tile.write(job.scales, column / 32, &exponent, 1);
    }
  });
}

bool encode_mx4(const EncodeJob& job) {
  return for_each_tile(job, job.group, [&](Tile& tile, int64_t begin, int64_t end) {
    for (int64_t index = begin / job.group; index < end / job.group; ++index) {
      Group group(tile, index * job.group, job.group);
      const vfloat peak = group.peak();
      vint exponent{};
      for (int lane = 0; lane < kLanes; ++lane) exponent[lane] = mx4_exponent(peak[lane], job.rounding);
      const vfloat gain = inverse_scale(exponent);
      const int64_t offset = index * (job.group / 2 + 1);
      // Setting the last bit moves a tie away from zero, and moves no other value across one.
      group.write_nibbles(job.data, offset, [&](vfloat v) { return to_e2m1(from_bits(bits_of(v * gain) | 1)); });
      tile.write(job.data, offset + job.group / 2, &exponent, 1);
    }
  });
}

}  // namespace qbench::QBENCH_ISA
