// Integers of 2 to 8 bits: `Integers` in integers.py, which describes their planes.
#pragma once

#include <cstdint>

namespace qbench {

struct Integers {
  int bits;
  bool symmetric;
  int64_t rows, cols;  // that share a scale, or 0 for the whole axis
  bool grouped;        // whether they are a part of one row
};

}  // namespace qbench

#ifdef QBENCH_ISA
namespace qbench::QBENCH_ISA {

// Code i of a stream of bits. It reads no byte past that code's last.
inline int code_at(const uint8_t* stream, uint64_t i, int bits) {
  const uint64_t first = i * bits, last = first + bits - 1;
  return (stream[first / 8] | stream[last / 8] << 8) >> first % 8 & ((1 << bits) - 1);
}

}  // namespace qbench::QBENCH_ISA
#endif
