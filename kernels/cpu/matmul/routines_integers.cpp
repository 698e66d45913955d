// The routines of the integers other than int8 and int4.
#include "matmul/decoders_integers.h"
#include "matmul/row_loops.h"

namespace qbench::QBENCH_ISA {
namespace {

template <int kBits>
const Routines& of_width(const Integers& form) {
  return form.grouped && form.cols == 32 ? kRoutines<BitStream<kBits, true>> : kRoutines<BitStream<kBits, false>>;
}

}  // namespace

const Routines& bit_stream_routines_for(const Weight& weight) {
  if (weight.integers.cols % 32) return kRoutines<OddBitStream>;
  switch (weight.integers.bits) {
    case 2: return of_width<2>(weight.integers);
    case 3: return of_width<3>(weight.integers);
    case 4: return of_width<4>(weight.integers);
    case 5: return of_width<5>(weight.integers);
    case 6: return of_width<6>(weight.integers);
    case 7: return of_width<7>(weight.integers);
    default: return of_width<8>(weight.integers);
  }
}

}  // namespace qbench::QBENCH_ISA
