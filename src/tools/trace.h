// Intermediate values, to compare with another implementation.
#pragma once

#include "data/packing.h"
#include "drafter/drafter.h"

namespace blockdraft {

struct TraceRequest {
  std::vector<Row> rows;         // run packed
  std::vector<int64_t> taps;     // if empty, the drafter's, or else none
  std::vector<int64_t> anchors;  // indices into the packed tokens, in any order
  bool gradients = false;
  std::string loss = "ce";
  bool dpace = false;
  std::optional<int64_t> chunk_anchors;
};

/// In fp32: target_logits [tokens, V] and taps [tokens, taps * H]; with a drafter, draft_logits [anchors, block, V]
/// before any head of a variant; with `gradients`, the loss, the loss_weight that it was divided by, and grad.NAME for
/// each of the drafter's tensors.
NamedTensors trace(const Target& target, const Drafter* drafter, const TraceRequest& request);

}  // namespace blockdraft
