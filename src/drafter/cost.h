// What one micro-batch costs a drafter worker, worked out from the config alone.
#pragma once

#include "drafter/config.h"

namespace blockdraft {

struct DrafterLoad {
  int64_t tokens = 0;
  int64_t anchors = 0;
  int64_t chunk_anchors = 0;  // blocks that go through both passes together
  int64_t head_rows = 0;      // rows of logits that exist at once
  bool in_fp8 = false;
};

struct DrafterCost {
  int64_t parameters = 0;
  int64_t activation_bytes = 0;  // at the peak of `forward_backward`
  double gemm_flops = 0;         // forward and backward, the head included
  double attention_flops = 0;    // if all the tokens are one row, which is the worst case
};

DrafterCost drafter_cost(const DrafterConfig& config, int64_t element_bytes, const DrafterLoad& load);

}  // namespace blockdraft
