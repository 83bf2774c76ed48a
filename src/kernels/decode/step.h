// A decoding step as kernels see it; ops/decode/step.h gives the meanings.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

/// The most nodes from a root to a leaf: a block of the drafter, and one for each lane of a warp.
constexpr int kPathLength = 32;

struct Step {
  const int32_t* slots;    // [sequences]
  const int32_t* lengths;  // [sequences]
  const int32_t* depths;   // [sequences, width]
  const int32_t* paths;    // [sequences, width, kPathLength]
  int sequences;
  int width;
};

}  // namespace blockdraft::kernels
