// The target's logits at the labelled slots, for losses that compare distributions.
#pragma once

#include "ops/loss/distillation.h"
#include "ops/loss/head.h"
#include "target/vocabulary.h"

namespace blockdraft {

/// Blocks overlap, so many slots predict the same position. Each position's logits are computed once, a few blocks at a
/// time. Anchors ascend, so later blocks can reuse only the last `drafts` positions computed, and only those are
/// cached.
class Teacher {
 public:
  /// hidden is [tokens, H], after the target's final norm. anchors are [blocks] int32, and labels
  /// [blocks, drafts] int32, negative where there is none.
  Teacher(const ops::Backend& backend, at::Tensor hidden, ops::Head head, const at::Tensor& anchors,
          const at::Tensor& labels, LogitCap cap = {});

  /// The logits for the next `blocks` blocks. The GEMM has `capacity` rows, which must cover their labelled positions
  /// that no earlier block has. `HeadCapacity::kCounted` counts those, which waits for the device.
  ops::TeacherLogits next(int64_t blocks, int64_t capacity);

 private:
  const ops::Backend& backend_;
  at::Tensor hidden_;
  ops::Head head_;
  LogitCap cap_;
  // The labelled positions are numbered in ascending order from 1. A position's number is its rank.
  at::Tensor ranks_;      // [remaining blocks, drafts] int64: of each slot's position, 0 where there is no label
  at::Tensor positions_;  // [tokens + 1] int64: the position of each rank
  at::Tensor last_rank_;  // int64 scalar: the highest rank whose logits have been computed
  at::Tensor cached_;     // [drafts, V]: the logits of the `drafts` ranks that end at `last_rank_`
};

}  // namespace blockdraft
