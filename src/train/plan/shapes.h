// The sizes at which micro-batches run. A CUDA graph has fixed sizes, so a GPU has a few to choose from.
#pragma once

#include "data/dataset.h"
#include "data/tables.h"
#include "train/plan/plan.h"

namespace blockdraft {

class Shapes {
 public:
  /// If `fixed`, it picks the few that leave the first micro-batches of `data` the least unused work. Otherwise each
  /// micro-batch has a shape of its own. Either way a resumed run finds the same shapes, and their tokens depend on
  /// the rows alone, as the feature cache needs.
  Shapes(const RunConfig& config, const Plan& plan, const Dataset& data, const BatchShape& capacity, bool fixed);

  // A long row, and the trunk of a tree, has a shape of its own, which is never captured.
  BatchShape for_training(const MicroBatch& batch) const;
  BatchShape for_evaluation(const PackedRows& rows, int64_t anchors) const;
  /// Those to warm up and capture, the largest first, so that the others can reuse its memory.
  std::vector<BatchShape> all() const;
  /// One of them for each count of tokens.
  std::vector<BatchShape> lengths() const;

 private:
  bool is_long(const PackedRows& rows) const { return std::ssize(rows.tokens) > config_.batch_tokens; }
  BatchShape least_for(const MicroBatch& batch) const;
  /// The drafter's arithmetic.
  double cost_of(const BatchShape& shape) const;

  const RunConfig& config_;
  int64_t chunk_blocks_;
  int64_t head_blocks_;
  // A batch's shape combines its tokens from the first list with its anchors and head from the second. Both ascend to
  // the capacity, and are empty unless shapes are fixed.
  std::vector<BatchShape> by_tokens_;
  std::vector<BatchShape> by_blocks_;  // anchors and head
};

}  // namespace blockdraft
