// The CUDA encoders without a GPU: a loop takes the place of the threads. one_lane.py defines QBENCH_KINDS.
#include "ggml_threads.h"

using namespace qbench::cuda;

#define KIND(kind)                                                                      \
  extern "C" void prepare_rows_##kind(const Job* job, int64_t threads) {                \
    for (int64_t index = threads; index--;) prepare_row<kinds::kind>(*job, index);      \
  }                                                                                     \
  extern "C" void encode_blocks_##kind(const Job* job, int64_t threads) {               \
    for (int64_t index = threads; index--;) encode_block<kinds::kind>(*job, index);     \
  }

QBENCH_KINDS
