// A loss over the drafter's hidden states, with its gradient.
#pragma once

#include "drafter/drafter.h"
#include "drafter/loss.h"
#include "ops/distillation.h"

namespace blockdraft {

/// Sums over the slots that have a label, kept in an fp32 vector on the device.
enum Total : int64_t { kWeightedLoss, kWeight, kCorrect, kLabels, kTotalCount };

struct Answers {
  Tensor labels;   // [blocks, drafts] int32, negative where there is none
  Blocks blocks;   // whose anchors are rows of `teacher`
  Tensor teacher;  // [tokens, H], read only if the loss needs it
};

class Objective {
 public:
  Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows);

  /// Adds to `totals`, and returns the gradient of the weighted loss, which is not yet divided by the weight.
  /// hidden is [blocks * block_size, H]. `head` are the gradients of the variant's head.
  Tensor score(const Tensor& hidden, const Answers& answers, const Tensor& totals, Gradients& head) const;

 private:
  ops::Distilled judge(const Tensor& predicting, const Answers& answers) const;
  /// The same through a variant's head, by whole blocks, since the gradients of that head need the slots' weights.
  ops::Distilled judge_amended(const Tensor& predicting, const Answers& answers, Gradients& head) const;
  ops::Teacher teacher_of(const Tensor& hidden, const Tensor& anchors) const;
  /// Shaped as `labels`.
  Tensor weigh(const Tensor& labels, const Tensor& cross_entropy) const;

  const Drafter& drafter_;
  Loss loss_;
  ops::Head head_;
  Tensor depths_;  // [drafts] int32, from 0
  Tensor decay_;
  int64_t head_rows_;
};

}  // namespace blockdraft
