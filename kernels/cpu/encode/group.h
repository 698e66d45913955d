// Weights that share a scale, one group in each lane.
#pragma once

#include "tiles.h"

namespace qbench::QBENCH_ISA::encoding {

// A group of any even size, held a piece at a time. What lies beyond the row's end is zero.
class Group {
 public:
  vfloat low{}, high{};  // widened to hold 0

  Group(const EncodeJob& job, Tile& tile, int64_t column)
      : tile_(tile), column_(column), size_(job.group), inside_(job.cols - column) {
    for (int64_t at = 0; at < size_; at += kPiece) {
      const Extent range = extent(x_, read_piece(at));
      low = lesser(range.low, low);
      high = greater(range.high, high);
    }
  }

  vfloat peak() const { return magnitude(greater(-low, high)); }

  // Stores code(value, column) for each value, in fields of Bits that fill each byte from its lowest bit.
  template <int Bits, class Code>
  void write(OutputPlane plane, int64_t offset, Code code) {
    constexpr int kInWord = 32 / Bits, kInByte = 8 / Bits;
    for (int64_t at = 0; at < size_; at += kPiece) {
      const int count = size_ > kPiece ? read_piece(at) : int(size_);
      const auto write_word = [&](int first, int fields) {
        vuint word{};
        for (int i = 0; i < fields; ++i) word |= vuint(code(x_[first + i], column_ + at + first + i)) << (Bits * i);
        const vint bytes = vint(word);
        tile_.write(plane, offset + (at + first) / kInByte, &bytes, fields / kInByte);
      };
      int first = 0;
      for (; first + kInWord <= count; first += kInWord) write_word(first, kInWord);
      for (; first < count; first += kInByte) write_word(first, kInByte);
    }
  }

 private:
  static constexpr int kPiece = 128;

  // Returns the piece's size.
  int read_piece(int64_t at) {
    const int count = size_ - at < kPiece ? int(size_ - at) : kPiece;
    const int present = inside_ - at >= count ? count : inside_ > at ? int(inside_ - at) : 0;
    tile_.read(column_ + at, present, x_);
    for (int i = present; i < count; ++i) x_[i] = vfloat{};
    return count;
  }

  vfloat x_[kPiece];
  Tile& tile_;
  int64_t column_, size_, inside_;
};

}  // namespace qbench::QBENCH_ISA::encoding
