// What the bindings hand to an encoder of the IQ1, IQ2 and IQ3 types, whose codes are points of a codebook.
#pragma once

#include "encode.h"

namespace qbench {

// For each point of the whole lattice, the codebook's points that may stand in for it. ggml/codebooks.py builds it.
struct Lattice {
  // A list is padded to a multiple of this, with copies of its last candidate.
  static constexpr int kPadding = 16;
  // A candidate is  shell << 27 | index in the codebook << 16 | levels,  so a list's order is that of its numbers.
  // Shell 0 is the lattice point itself, and shell n is the nth nearest distance from it.
  static constexpr int kIndexShift = 16, kShellShift = 27;

  struct List {
    int32_t start, count;
  };

  const List* lists;
  const int32_t* candidates;
};

using GridEncoder = bool(const EncodeJob&, Lattice);

QBENCH_DECLARE(GridEncoder encode_iq1_s, encode_iq1_m)
QBENCH_DECLARE(GridEncoder encode_iq2_xxs, encode_iq2_xs, encode_iq2_s, encode_iq3_xxs, encode_iq3_s)

}  // namespace qbench
