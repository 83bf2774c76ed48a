// The memory and arithmetic that a target takes.
#pragma once

#include "ops/backend.h"
#include "target/config.h"

namespace blockdraft {

/// What the first `layers` layers cost for `tokens` tokens in one row, worked out from the config alone.
struct TargetCost {
  int64_t layer_bytes = 0;
  int64_t vocabulary_bytes = 0;
  int64_t activation_bytes = 0;  // that the allocator holds for a pass, less its outputs
  double gemm_flops = 0;
  double mixing_flops = 0;  // attention and the delta rule
};
TargetCost target_cost(const TargetConfig& config, ops::Precision precision, int64_t layers, int64_t tokens);

/// Of the embedding and the head.
int64_t vocabulary_bytes(const TargetInfo& target, ops::Precision precision);

}  // namespace blockdraft
