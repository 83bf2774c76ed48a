// What one micro-batch costs a drafter worker, worked out from the config alone.
#pragma once

#include "drafter/config.h"

namespace blockdraft {

struct DrafterLoad {
  int64_t tokens = 0;
  int64_t anchors = 0;
  int64_t chunk_anchors = 0;
  int64_t head_rows = 0;
};

struct DrafterCost {
  int64_t parameters = 0;
  int64_t activation_bytes = 0;  // at the peak of `learn`
  double gemm_flops = 0;      // forward and backward, the head included
  double attention_flops = 0;    // for one row of all the tokens
};

DrafterCost drafter_cost(const DrafterConfig& config, int64_t element_bytes, const DrafterLoad& load);

}  // namespace blockdraft
