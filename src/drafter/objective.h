// A loss over the drafter's hidden states, with its gradient.
#pragma once

#include "data/tables.h"
#include "drafter/drafter.h"
#include "drafter/loss.h"
#include "drafter/teacher.h"
#include "ops/loss/head.h"

namespace blockdraft {

/// Sums over the slots that have a label, kept in an fp32 vector on the device.
enum Total : int64_t { kWeightedLoss, kWeight, kCorrect, kLabels, kTotalCount };

struct BlockLabels {
  Tensor labels;   // [blocks, drafts] int32, negative where there is none
  Tensor anchors;  // [blocks] int32: their tokens
  HeadCapacity room;
  Teacher* teacher = nullptr;  // whose next blocks these are, if the loss needs one
};

/// Blocks go through the head in pieces of up to `head_rows` slots, so that the logits of all never exist at once.
class Objective {
 public:
  Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows);

  bool needs_teacher() const { return loss_.needs_teacher(); }

  /// Adds to `totals`, and returns the gradient of the weighted loss, which is not yet divided by the weight.
  /// hidden is [blocks * block_size, H]. `head` are the gradients of the variant's head.
  Tensor score(const Tensor& hidden, const BlockLabels& answers, const Tensor& totals, Gradients& head) const;

 private:
  class Piece;

  /// Both give a row for each that the piece takes, and leave it the weights of its slots.
  ops::HeadLoss judge_by_labels(const Tensor& predicting, Piece& piece) const;
  ops::HeadLoss judge_by_logits(const Tensor& predicting, Piece& piece, Gradients& head) const;
  void weigh(Piece& piece, const Tensor& cross_entropy) const;

  const Drafter& drafter_;
  Loss loss_;
  bool by_logits_;  // whether a teacher or a variant needs to see them
  ops::Head head_;
  Tensor decay_;  // [drafts]
  int64_t piece_blocks_;
};

/// The least room in which `Objective` can score these tables, which are on the host, `chunk_blocks` at a time.
HeadCapacity head_capacity(const BatchTables& tables, int64_t chunk_blocks, int64_t piece_blocks);

}  // namespace blockdraft
