// What the bindings hand to the search of effort=high. The terms are those of ggml/blocks.py.
#pragma once

#include "encode.h"

namespace qbench {

constexpr int kMostSubBlocks = 16;

struct RefitType {
  int size, count;              // weights in a sub-block, and sub-blocks in a block
  float lowest, highest;        // levels
  float least_scale, top_scale;
  bool affine;
  int scale_reach, depth_reach;  // how many steps each way the first sweep goes
  float fineness;                // a lone sub-block's unit moves by this share of itself in a step
};

struct RefitJob {
  RefitType type;
  EncodeJob input;       // its data plane takes a byte for each code
  const float* earlier;  // [rows, cols]: the values to improve on
  float* fields;         // [rows, blocks, 2 + 2 * count]: their scales, which are replaced
  OutputPlane better;    // a byte for each block
};

QBENCH_DECLARE(void refit(const RefitJob& job))

}  // namespace qbench
