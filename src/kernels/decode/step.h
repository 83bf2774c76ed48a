// A decoding step as kernels see it; ops/decode/step.h gives the meanings.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

/// The most nodes from a root to a leaf. It bounds the drafter's block size, and gives each lane of a warp one node.
constexpr int kPathLength = 32;

struct Step {
  const int32_t* sequences;  // [batch_size]: the index of each in the caches
  const int32_t* lengths;    // [batch_size]
  const int32_t* depths;     // [batch_size, width]
  const int32_t* paths;      // [batch_size, width, kPathLength]
  int batch_size;
  int width;
};

}  // namespace blockdraft::kernels
