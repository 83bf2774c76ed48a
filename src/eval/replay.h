// What a drafter would have had accepted at each position of a finished reply. Training and `eval` both measure this.
#pragma once

#include "drafter/backward.h"
#include "eval/acceptance.h"

namespace blockdraft {

/// How much of the work exists at once.
struct ReplayChunks {
  int64_t blocks = 0;
  int64_t head_rows = 0;  // of logits, unless a tree needs those of whole chunks
};

/// For each of `budgets`, which may hold kChain, and each block: how many of its labels the draft holds before its
/// first miss. -> [budgets, blocks] int32. With the chain alone it never waits for the device.
Tensor accepted_drafts(const Drafter& drafter, const DrafterBatch& batch, std::span<const int64_t> budgets,
                       const ReplayChunks& chunks);

/// Runs the target over one prompt and its reply. -> [tokens, taps * H], with the padding of a pass.
Tensor row_features(const Target& target, const DrafterConfig& config, const PackedRows& row);

/// `accepted_drafts` on the host, for each of the row's anchor candidates. `features` is from `row_features`.
Tensor accepted_drafts(const Drafter& drafter, const PackedRows& row, const Tensor& features,
                       std::span<const int64_t> budgets);

}  // namespace blockdraft
