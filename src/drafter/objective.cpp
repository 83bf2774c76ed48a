#include "drafter/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

namespace blockdraft {
namespace {

constexpr double kDpaceFloor = 0.5;  // of a slot's chance of being right, so that early misses silence no later slot

/// A slot counts towards every prefix that it is part of. Slots with no label have a cross-entropy of 0.
Tensor dpace_weights(const Tensor& cross_entropy, const Tensor& labelled) {
  const Tensor reached = ((-cross_entropy).exp() * (1 - kDpaceFloor) + kDpaceFloor).cumprod(1);
  return (reached * labelled).flip(1).cumsum(1).flip(1);
}

}  // namespace

Objective::Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows)
    : drafter_(drafter),
      loss_(loss),
      head_(loss.needs_teacher() ? drafter.vocabulary().head
                                 : ops::Head::for_training(drafter.backend(), drafter.vocabulary().head)),
      depths_(at::arange(drafter.config().block_size - 1, at::device(drafter.backend().device()).dtype(at::kInt))),
      decay_((depths_ * (loss.gamma > 0 ? -1 / loss.gamma : 0)).exp()),
      head_rows_(head_rows) {}

Tensor Objective::score(const Tensor& hidden, const Answers& answers, const Tensor& totals) const {
  const Tensor& labels = answers.labels;
  const ops::Distilled head = judge(drafter_.predicting_slots(hidden), answers);
  const Tensor labelled = (labels >= 0).to(at::kFloat);
  const Tensor weights =
      labelled * (loss_.dpace ? dpace_weights(head.cross_entropy.view_as(labels), labelled) : decay_);
  const Tensor correct = (head.best.view_as(labels) == labels).to(at::kFloat);
  totals.add_(at::stack({weights * head.loss.view_as(labels), weights, correct, labelled}).sum({1, 2}));

  const Tensor grad_hidden = at::empty_like(hidden).unflatten(0, {labels.size(0), -1});
  grad_hidden.select(1, 0).zero_();
  Tensor predicting = grad_hidden.slice(1, 1);
  at::mul_out(predicting, head.grad_hidden.view_as(predicting), weights.unsqueeze(2));
  return grad_hidden.flatten(0, 1);
}

ops::Distilled Objective::judge(const Tensor& predicting, const Answers& answers) const {
  const Tensor labels = answers.labels.flatten();
  if (!loss_.needs_teacher()) {
    const ops::HeadLoss plain = ops::head_loss(drafter_.backend(), predicting, head_, labels, head_rows_);
    return {plain, plain.loss};
  }
  // The target predicts the token at anchor + k from the one before it.
  const ops::Teacher teacher{answers.teacher, (answers.anchors.unsqueeze(1) + depths_).flatten()};
  return ops::distil(drafter_.backend(), predicting, drafter_.vocabulary().head, labels, teacher, loss_.mix,
                     head_rows_);
}

}  // namespace blockdraft
