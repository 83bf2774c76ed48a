// The drafter's forward and backward passes over one micro-batch.
#pragma once

#include <functional>

#include "data/tables.h"
#include "drafter/objective.h"

namespace blockdraft {

struct DrafterBatch {
  Tensor features;   // [tokens, taps * H]
  Tensor positions;  // [tokens] int32
  Blocks blocks;
  Tensor labels;   // [blocks, drafts] int32, negative where there is none
  Tensor teacher;  // [tokens, H]: the target's last hidden state, if the objective needs it
  HeadCapacity capacity;
};

/// Each row of `features` holds a token's taps, followed by the target's last hidden state if the objective needs it.
inline DrafterBatch drafter_batch(const DrafterConfig& config, const BatchTables& tables, const Tensor& features) {
  return {.features = features.slice(1, 0, config.feature_width()),
          .positions = tables.packing.positions,
          .blocks = {tables.block_tokens, tables.block_positions, tables.anchors},
          .labels = tables.labels,
          .teacher = features.slice(1, config.feature_width()),
          .capacity = tables.shape.head};
}

/// Lets the exchange of weights and gradients overlap the pass. Each is called once for every bucket: `need_weights`
/// in ascending order, then `gradient_ready` in descending order.
struct BucketHooks {
  std::function<void(int bucket)> need_weights = [](int /*bucket*/) {};
  std::function<void(int bucket)> gradient_ready = [](int /*bucket*/) {};
};

/// Contributes the gradient of the weighted loss to `gradients`, and adds to `totals` (see `Total`). Blocks never
/// attend to each other, so they go through both passes `chunk_blocks` at a time. That bounds activation memory without
/// recomputing anything.
void forward_backward(const Drafter& drafter, const Objective& objective, const DrafterBatch& batch,
                      int64_t chunk_blocks, DrafterGradients& gradients, const Tensor& totals,
                      const BucketHooks& hooks = {});

}  // namespace blockdraft
