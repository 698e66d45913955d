// Finds a layout's routines.
#include "matmul/decoders_channel.h"
#include "matmul/decoders_ggml.h"
#include "matmul/decoders_grouped.h"
#include "matmul/row_loops.h"

namespace qbench::QBENCH_ISA {
namespace {

template <class Group>
const Routines& grouped(int64_t group) {
  if (group == 32) return kRoutines<Grouped<Group, 32, true>>;
  if (group == 16) return kRoutines<Grouped<Group, 16, true>>;
  if (group % 32 == 0) return kRoutines<Grouped<Group, 32, false>>;
  return kRoutines<OddlyGrouped<Group>>;
}

}  // namespace

const Routines& routines_for(const Weight& weight) {
  switch (weight.kind) {
    case Kind::int8: return kRoutines<Int8>;
    case Kind::f16: return kRoutines<F16>;
    case Kind::bf16: return kRoutines<BF16>;
    case Kind::int4: return grouped<Int4Group>(weight.block);
    case Kind::intn: return bit_stream_routines_for(weight);
    case Kind::mxfp4: return kRoutines<Grouped<MxGroup<false>, 32, true>>;
    case Kind::mx4:
    case Kind::mx4_e3m0: return grouped<MxGroup<true>>(weight.block);
    case Kind::q4_0: return kRoutines<Q4<false>>;
    case Kind::q4_1: return kRoutines<Q4<true>>;
    case Kind::q5_0: return kRoutines<Q5<false>>;
    case Kind::q5_1: return kRoutines<Q5<true>>;
    case Kind::q8_0: return kRoutines<Q8_0>;
    case Kind::q2_k: return kRoutines<Q2_K>;
    case Kind::q3_k: return kRoutines<Q3_K>;
    case Kind::q4_k: return kRoutines<Q4_K>;
    case Kind::q5_k: return kRoutines<Q5_K>;
    case Kind::q6_k: return kRoutines<Q6_K>;
    default: return float_routines_for(weight);
  }
}

}  // namespace qbench::QBENCH_ISA
