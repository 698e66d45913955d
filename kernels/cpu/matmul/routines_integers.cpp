// The routines of the integers other than int8 and int4.
#include "matmul/decoders_integers.h"
#include "matmul/row_loops.h"

namespace qbench::QBENCH_ISA {

const Routines& bit_stream_routines_for(const Weight& weight) {
  if (weight.integers.cols % 32) return kRoutines<OddBitStream>;
  switch (weight.integers.bits) {
    case 2: return kRoutines<BitStream<2>>;
    case 3: return kRoutines<BitStream<3>>;
    case 4: return kRoutines<BitStream<4>>;
    case 5: return kRoutines<BitStream<5>>;
    case 6: return kRoutines<BitStream<6>>;
    case 7: return kRoutines<BitStream<7>>;
    default: return kRoutines<BitStream<8>>;
  }
}

}  // namespace qbench::QBENCH_ISA
