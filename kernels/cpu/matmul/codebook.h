// An IQ type's tables, in each form that a decoder reads. Plain data: the bindings fill it from what Python passes.
#pragma once

#include <cstdint>

namespace qbench {

struct Codebook {
  static constexpr int kMostPoints = 1024;

  // The value of each four-bit code. A grid's codes are a sign bit above the rank of a magnitude.
  alignas(64) float levels[16];
  alignas(16) int8_t level_bytes[16];

  // A grid's points, one after another.
  alignas(64) float points[8 * kMostPoints];
  // Each point's ranks. Weight j is in nibble j % 4, and the last four of eight take the nibbles' upper two bits.
  alignas(64) uint16_t ranks[kMostPoints];

  // For each stored sign field, the signs of eight weights: as bits, and as float32 sign bits.
  alignas(64) uint16_t sign_bits[256];
  alignas(64) uint32_t sign_masks[256 * 8];

  // IQ1's points in eighths: all with the shift added, then all with it taken away.
  static constexpr int kShiftedPoints = 2048;
  alignas(64) int8_t shifted[2 * kShiftedPoints * 8];
};

}  // namespace qbench
