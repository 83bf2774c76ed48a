// Turns the drafter's hidden states into a loss and its gradient: the head, the loss of loss.h, and each slot's weight.
#pragma once

#include "data/tables.h"
#include "drafter/drafter.h"
#include "drafter/loss.h"
#include "drafter/teacher.h"
#include "ops/loss/head.h"

namespace blockdraft {

/// Indexes `totals`, an fp32 vector on the device. Each entry is a sum over the slots that have a label.
enum Total : int64_t { kWeightedLoss, kWeight, kCorrect, kLabels, kTotalCount };

struct BlockLabels {
  Tensor labels;   // [blocks, drafts] int32, negative where there is none
  Tensor anchors;  // [blocks] int32: the anchors' tokens
  HeadCapacity capacity;
  Teacher* teacher = nullptr;  // if the loss needs one; it must have served exactly the blocks before these
};

/// Blocks go through the head in chunks of up to `head_rows` slots, so that only one chunk's logits exist at a time.
class Objective {
 public:
  Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows);

  const Loss& loss() const { return loss_; }
  const ops::Head& head() const { return head_; }
  bool needs_teacher() const { return loss_.needs_teacher(); }

  /// Memory for the logits of any one chunk of so many blocks.
  Tensor allocate_logits(int64_t blocks, const HeadCapacity& capacity) const;

  /// hidden is [blocks * block_size, H]. Returns its gradient of the weighted sum of the losses, which the optimizer
  /// later divides by the sum of the weights. Adds to `totals`, and contributes to the gradients of the variant's
  /// `head`. Each chunk in turn writes over `logits`.
  Tensor forward_backward(const Tensor& hidden, const BlockLabels& block_labels, const Tensor& logits,
                          const Tensor& totals, Gradients& head) const;

 private:
  class HeadChunk;

  // Each gives the loss of a chunk's gathered rows, `predicting` [rows, H], and sets the chunk's weights.
  // `logits` [rows, vocabulary] is their scratch.
  /// Cross-entropy alone, in one op with the head. A variant's head gets only its candidates.
  ops::HeadLoss fused_loss(const Tensor& predicting, const Tensor& logits, HeadChunk& chunk, Gradients& head) const;
  /// Any mix of terms, and any variant's head.
  ops::HeadLoss loss_from_logits(const Tensor& predicting, const Tensor& logits, HeadChunk& chunk,
                                 Gradients& head) const;
  void set_weights(HeadChunk& chunk, const Tensor& cross_entropy) const;

  const Drafter& drafter_;
  Loss loss_;
  bool needs_logits_;  // for the teacher or for a variant that reads them
  ops::Head head_;
  Tensor decay_;         // [drafts] fp32: the weight of each slot of a block, unless the loss uses D-PACE
  int64_t head_blocks_;  // in one HeadChunk
};

/// Whether a run in FP8 quantises its head. Only the fused cross-entropy has an exact backward pass in FP8.
bool suits_fp8_head(const Loss& loss, const Variant& variant);

/// The least capacity that is enough for these tables, which are on the host. The drafter takes `chunk_blocks` blocks
/// at a time, and of those the head takes `head_blocks` at a time.
HeadCapacity head_capacity(const BatchTables& tables, int64_t chunk_blocks, int64_t head_blocks);

}  // namespace blockdraft
