// The target's logits, made for a few blocks at a time, and once for each position however many blocks draft it.
#pragma once

#include "ops/loss/distillation.h"

namespace blockdraft {

/// Anchors ascend, so all that a run of blocks shares with earlier runs lies among their last `drafts` positions, whose
/// logits are kept.
class Teacher {
 public:
  /// hidden is [tokens, H], after the target's final norm, and head [V, H]. anchors are [blocks] int32, and labels
  /// [blocks, drafts] int32, negative where there is none.
  Teacher(const ops::Backend& backend, at::Tensor hidden, at::Tensor head, const at::Tensor& anchors,
          const at::Tensor& labels);

  /// For the slots of the next `blocks` blocks. The product has `room` rows, which must be no fewer than the labelled
  /// positions that no earlier block has. Only `HeadCapacity::kCounted` waits for the device.
  ops::TeacherLogits next(int64_t blocks, int64_t room);

 private:
  const ops::Backend& backend_;
  at::Tensor hidden_;
  at::Tensor head_;
  // A position's rank counts the labelled positions up to it. All three are int64.
  at::Tensor ranks_;      // [blocks to come, drafts], 0 where there is no label
  at::Tensor positions_;  // [tokens + 1], by rank
  at::Tensor reached_;    // the highest rank that has been made
  at::Tensor kept_;       // [drafts, V]: the logits of the ranks up to that
};

}  // namespace blockdraft
