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
  Tensor labels;   // as in BlockLabels
  Tensor teacher;  // [tokens, H]: the target's last hidden state, if the objective needs it
  HeadCapacity room;
};

/// `readout` is the taps, and after them the teacher's columns if there are any.
inline DrafterBatch drafter_batch(const DrafterConfig& config, const BatchTables& tables, const Tensor& readout) {
  return {.features = readout.slice(1, 0, config.feature_width()),
          .positions = tables.packing.positions,
          .blocks = {tables.block_tokens, tables.block_positions, tables.anchors},
          .labels = tables.labels,
          .teacher = readout.slice(1, config.feature_width()),
          .room = tables.shape.head};
}

/// Lets the exchange of weights and gradients overlap the pass. Each is called once for every bucket: `need_weights`
/// in ascending order, then `gradient_ready` in descending order.
struct BucketHooks {
  std::function<void(int bucket)> need_weights = [](int /*bucket*/) {};
  std::function<void(int bucket)> gradient_ready = [](int /*bucket*/) {};
};

/// Contributes the gradient of the weighted loss, and adds to `totals`. Blocks never see each other, so they go through
/// both passes `chunk_blocks` at a time: that bounds memory as recomputation would, and costs no arithmetic.
void learn(const Drafter& drafter, const Objective& objective, const DrafterBatch& lesson, int64_t chunk_blocks,
           DrafterGradients& gradients, const Tensor& totals, const BucketHooks& hooks = {});

}  // namespace blockdraft
