// The k-quants and tq2_0 as the integer kernel reads them. See `integer.cpp` for what each must provide.
//
// All keep 16 neighbouring weights in one bit field of 16 neighbouring bytes. A chunk of lanes takes the same 16
// places from four runs of 32 weights, one run in each lane, so no byte has to leave its chunk.
#pragma once

#include "matmul/bytes.h"
#include "matmul/decoder.h"

namespace qbench::QBENCH_ISA {

// In a chunk, lanes 1, 2 and 3 take the runs that lie kSecond, kThird and their sum after lane 0's.
template <int kBlockBytes, int kSecond, int kThird>
struct KCodes {
  static constexpr int kBytes = kBlockBytes;
  static constexpr float kUnit = 1;
  using Tail = void;

  static constexpr int run_of(int lane) {
    return lane % 2 * kSecond + lane / 2 % 2 * kThird + lane / 8 * (7 - kSecond - kThird);
  }
  static constexpr int sixteenth_of(int lane) { return 2 * run_of(lane) + lane / 4 % 2; }
  static constexpr int column(int lane, int j) { return 16 * sixteenth_of(lane) + j; }

  const uint8_t* block;
  int part;

  QBENCH_INLINE KCodes(const Row& row, int64_t i, int part) : block(row.data + kBytes * i), part(part) {}
};

struct Q2_KCodes : KCodes<84, 1, 2> {
  using KCodes::KCodes;
  using Field = Fields<2>;
  static constexpr int kLargest = 3;

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    const vuint bytes = runs_of_32(block + 16, 32, part);
    return Field::of(pick_lanes<kVector>(bytes, bytes));
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    static constexpr PerLane own = [](int lane) { return byte_list(sixteenth_of(lane)); };
    const vint both = vint(pick_bytes(repeat_16(block), own[part]));
    const vfloat scales = to_float(both & 15) * splat_half(block + 80);
    return (dot * scales - total * (to_float(both >> 4) * splat_half(block + 82))) * unit;
  }
};

struct TQ2_0Codes : KCodes<66, 1, 2> {
  using KCodes::KCodes;
  using Field = Fields<2>;
  static constexpr int kLargest = 3;

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    const vuint bytes = runs_of_32(block, 32, part);
    return Field::of(pick_lanes<kVector>(bytes, bytes));
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    return (dot - total) * unit * splat_half(block + 64);
  }
};

struct Q3_KCodes : KCodes<110, 2, 1> {
  using KCodes::KCodes;
  using Field = Fields<4>;
  static constexpr int kLargest = 7;

  // Runs `first` and `first + 2` of each four, as the two nibbles of a byte.
  QBENCH_INLINE vuint joined(int first) const {
    static constexpr PerLane half = [](int lane) { return lane / 8 * 4; };
    static constexpr uint8_t placed[2][16] = {{0, 4, 0, 4, 64, 68, 64, 68, 0, 4, 0, 4, 64, 68, 64, 68},
                                              {0, 0, 4, 4, 0, 0, 4, 4, 64, 64, 68, 68, 64, 64, 68, 68}};
    const vuint thirds = pick_bytes(repeat_16(placed[first]), repeat_32(block) >> half[part] & 15 * kEachOfFour);
    return (runs_of_32(block + 32, 32, part) >> 2 * first & 0x33 * kEachOfFour) | thirds;
  }

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    return Field::of(pick_lanes<kVector>(joined(0), joined(1)));
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    // The block's last 16 bytes, so its scales start at byte 2.
    const vuint last = repeat_16(block + 94);
    static constexpr PerLane low_byte = [](int lane) { return byte_list(2 + sixteenth_of(lane) % 8); };
    static constexpr PerLane low_bit = [](int lane) { return sixteenth_of(lane) / 8 * 4; };
    static constexpr PerLane high_byte = [](int lane) { return byte_list(0x80, 10 + sixteenth_of(lane) % 4); };
    static constexpr PerLane high_bit = [](int lane) { return 4 + sixteenth_of(lane) / 4 * 2; };
    const vuint biased = (pick_bytes(last, low_byte[part]) >> low_bit[part] & 15) |
                         (pick_bytes(last, high_byte[part]) >> high_bit[part] & 48);
    return (dot - 4.0f * total) * unit * (to_float(vint(biased) - 32) * splat_half(block + 108));
  }
};

template <bool kFifthBit>
struct SixBitScaleCodes : KCodes<kFifthBit ? 176 : 144, 1, 4> {
  using Base = KCodes<kFifthBit ? 176 : 144, 1, 4>;
  using Base::Base, Base::block, Base::part, Base::run_of;
  using Field = Fields<4, kFieldsStay && !kFifthBit>;
  static constexpr int kLargest = kFifthBit ? 31 : 15;
  static constexpr float kUnit = 1.0f / 16;

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    const uint8_t* nibbles = block + Base::kBytes - 128;
    const vuint both = pick_lanes<kVector>(runs_of_32(nibbles, 32, part), runs_of_32(nibbles + 64, 32, part));
    const vuint four = Field::of(both);
    if (!kFifthBit) return four;
    static constexpr PerLane from = [](int lane) { return run_of(lane); };
    const vuint fifths = repeat_32(block + 16);
    return four | (move_bits(pick_lanes<kVector>(fifths, fifths), from[part], 4) & 16 * kEachOfFour);
  }

  // A scale and a minimum each lie in at most two bytes. Masked and weighted, they add up to 16 times its value.
  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    static constexpr PerLane bytes = [](int lane) {
      const int run = run_of(lane);
      return run < 4 ? byte_list(4 + run, 0x80, 8 + run) : byte_list(8 + run, run, 8 + run, 4 + run);
    };
    static constexpr PerLane masks = [](int lane) { return run_of(lane) < 4 ? 0x003F003F : 0xC0F0C00F; };
    static constexpr PerLane factors = [](int lane) { return run_of(lane) < 4 ? 0x00100010 : 0x04010410; };
    const vint both = vint(multiply_pairs(pick_bytes(repeat_16(block), bytes[part]) & masks[part], factors[part]));
    const vfloat scales = to_float(both & 0xFFFF) * splat_half(block);
    return (dot * scales - total * (to_float(both >> 16) * splat_half(block + 2))) * unit;
  }
};

struct Q6_KCodes : KCodes<210, 2, 1> {
  using KCodes::KCodes;
  using Field = Fields<4, false>;
  static constexpr int kLargest = 63;
  static constexpr float kUnit = 0x1p-24f;

  template <int kVector>
  QBENCH_INLINE vuint codes() const {
    static constexpr PerLane from = [](int lane) { return run_of(lane) % 4 * 2; };
    const vuint four = Field::of(pick_lanes<kVector>(runs_of_32(block, 64, part), runs_of_32(block + 32, 64, part)));
    const vuint highs = runs_of_32(block + 128, 32, part);
    return four | (move_bits(pick_lanes<kVector>(highs, highs), from[part], 4) & 48 * kEachOfFour);
  }

  QBENCH_INLINE vfloat scaled(vfloat dot, vfloat total, vfloat unit) const {
    // In a lane's top byte, a scale keeps its sign.
    static constexpr PerLane own = [](int lane) { return byte_list(0x80, 0x80, 0x80, sixteenth_of(lane)); };
    const vfloat scales = to_float(vint(pick_bytes(repeat_16(block + 192), own[part])));
    return (dot - 32.0f * total) * unit * (scales * splat_half(block + 208));
  }
};

}  // namespace qbench::QBENCH_ISA
