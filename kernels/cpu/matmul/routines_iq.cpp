// The routines of GGML's IQ, FP4, ternary and 1-bit types. In a file of their own, they compile beside the others.
#include "matmul/decoders_grid.h"
#include "matmul/decoders_iq1.h"
#include "matmul/decoders_ternary.h"
#include "matmul/decoders_uneven.h"
#include "matmul/row_loops.h"

namespace qbench::QBENCH_ISA {

const Routines& iq_routines_for(const Weight& weight) {
  switch (weight.kind) {
    case Kind::iq1_s: return kRoutines<ShiftedGrid<IQ1_S>>;
    case Kind::iq1_m: return kRoutines<ShiftedGrid<IQ1_M>>;
    case Kind::iq2_xxs: return kRoutines<Grid<IQ2_XXS>>;
    case Kind::iq2_xs: return kRoutines<Grid<IQ2_XS>>;
    case Kind::iq2_s: return kRoutines<Grid<IQ2_S>>;
    case Kind::iq3_xxs: return kRoutines<Grid<IQ3_XXS>>;
    case Kind::iq3_s: return kRoutines<Grid<IQ3_S>>;
    case Kind::iq4_xs: return kRoutines<IQ4_XS>;
    case Kind::iq4_nl: return kRoutines<IQ4_NL>;
    case Kind::tq1_0: return kRoutines<TQ1_0>;
    case Kind::tq2_0: return kRoutines<TQ2_0>;
    case Kind::ggml_mxfp4: return kRoutines<GgmlMxfp4>;
    case Kind::ggml_nvfp4: return kRoutines<GgmlNvfp4>;
    case Kind::q1_0: return kRoutines<Q1_0>;
    case Kind::q2_0: return kRoutines<Q2_0>;
    default: __builtin_unreachable();
  }
}

}  // namespace qbench::QBENCH_ISA
