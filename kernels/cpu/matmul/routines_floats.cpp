// The routines of the FP8 layouts, mxfp8, mxfp6 and nvfp4. In a file of their own, they compile beside the others.
#include "matmul/decoders_floats.h"
#include "matmul/row_loops.h"

namespace qbench::QBENCH_ISA {

const Routines& float_routines_for(const Weight& weight) {
  switch (weight.kind) {
    case Kind::fp8: return kRoutines<Fp8<E4M3>>;
    case Kind::fp8_e5m2: return kRoutines<Fp8<E5M2>>;
    case Kind::fp8_block: return kRoutines<Fp8Block<E4M3>>;
    case Kind::fp8_e5m2_block: return kRoutines<Fp8Block<E5M2>>;
    case Kind::f8_e4m3: return kRoutines<UnscaledFp8>;
    case Kind::mxfp8: return kRoutines<Mxfp8<E4M3>>;
    case Kind::mxfp8_e5m2: return kRoutines<Mxfp8<E5M2>>;
    case Kind::mxfp6: return kRoutines<Mxfp6<3>>;
    case Kind::mxfp6_e3m2: return kRoutines<Mxfp6<2>>;
    case Kind::nvfp4: return kRoutines<Grouped<Nvfp4Group, 16, true>>;
    default: return iq_routines_for(weight);
  }
}

}  // namespace qbench::QBENCH_ISA
