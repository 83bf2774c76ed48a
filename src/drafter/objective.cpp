#include "drafter/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

#include "ops/product.h"

namespace blockdraft {
namespace {

constexpr double kDpaceFloor = 0.5;  // of a slot's chance of being right, so that early misses silence no later slot

/// A slot counts towards every prefix that it is part of. Slots with no label have a cross-entropy of 0.
Tensor dpace_weights(const Tensor& cross_entropy, const Tensor& labelled) {
  const Tensor reached = ((-cross_entropy).exp() * (1 - kDpaceFloor) + kDpaceFloor).cumprod(1);
  return (reached * labelled).flip(1).cumsum(1).flip(1);
}

/// A head that reads the token before a slot has none after a gap in the labels.
Tensor up_to_first_gap(const Tensor& labels) { return labels.where((labels >= 0).cumprod(1) > 0, -1); }

}  // namespace

Objective::Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows)
    : drafter_(drafter),
      loss_(loss),
      head_(loss.needs_teacher() || drafter.config().has_own_head()
                ? drafter.vocabulary().head
                : ops::Head::for_training(drafter.backend(), drafter.vocabulary().head)),
      depths_(at::arange(drafter.config().drafts(), at::device(drafter.backend().device()).dtype(at::kInt))),
      decay_((depths_ * (loss.gamma > 0 ? -1 / loss.gamma : 0)).exp()),
      head_rows_(head_rows) {}

Tensor Objective::score(const Tensor& hidden, const Answers& answers, const Tensor& totals, Gradients& head) const {
  const bool amended = drafter_.config().has_own_head();
  const Tensor labels = amended ? up_to_first_gap(answers.labels) : answers.labels;
  const ops::Distilled judged =
      amended ? judge_amended(drafter_.predicting_slots(hidden), {labels, answers.blocks, answers.teacher}, head)
              : judge(drafter_.predicting_slots(hidden), answers);
  const Tensor labelled = (labels >= 0).to(at::kFloat);
  const Tensor weights = weigh(labels, judged.cross_entropy);
  const Tensor correct = (judged.best.view_as(labels) == labels).to(at::kFloat);
  totals.add_(at::stack({weights * judged.loss.view_as(labels), weights, correct, labelled}).sum({1, 2}));

  const Tensor grad_hidden = at::empty_like(hidden).unflatten(0, {labels.size(0), -1});
  grad_hidden.slice(1, 0, -labels.size(1)).zero_();
  Tensor predicting = grad_hidden.slice(1, -labels.size(1));
  at::mul_out(predicting, judged.grad_hidden.view_as(predicting), weights.unsqueeze(2));
  return grad_hidden.flatten(0, 1);
}

ops::Distilled Objective::judge(const Tensor& predicting, const Answers& answers) const {
  const Tensor labels = answers.labels.flatten();
  if (!loss_.needs_teacher()) {
    const ops::HeadLoss plain = ops::head_loss(drafter_.backend(), predicting, head_, labels, head_rows_);
    return {plain, plain.loss};
  }
  const ops::Teacher teacher = teacher_of(answers.teacher, answers.blocks.anchors.indices);
  return ops::distil(drafter_.backend(), predicting, drafter_.vocabulary().head, labels, teacher, loss_.mix,
                     head_rows_);
}

ops::Distilled Objective::judge_amended(const Tensor& predicting, const Answers& answers, Gradients& head) const {
  const ops::Backend& backend = drafter_.backend();
  const ops::Linear& shared_head = drafter_.vocabulary().head;
  const int64_t drafts = answers.labels.size(1);
  const Tensor previous = at::cat({answers.blocks.anchor_tokens().unsqueeze(1), answers.labels.slice(1, 0, -1)}, 1)
                              .clamp_min(0)
                              .to(at::kLong);
  ops::Distilled all = ops::Distilled::empty_for(predicting);
  const int64_t step = std::max<int64_t>(head_rows_ / drafts, 1);
  for (int64_t first = 0; first < answers.blocks.count(); first += step) {
    const auto part = [&](const Tensor& by_block) { return by_block.slice(0, first, first + step); };
    const Tensor hidden = predicting.slice(0, first * drafts, (first + step) * drafts);
    const Slots slots{hidden, part(previous).flatten(), part(answers.labels).flatten(),
                      ops::logits_of(backend, hidden, shared_head)};
    const ops::Teacher teacher =
        loss_.needs_teacher() ? teacher_of(answers.teacher, part(answers.blocks.anchors.indices)) : ops::Teacher();
    const ops::Distilled out = all.slice(first * drafts, (first + step) * drafts);
    const Judge judge = [&] {
      ops::distil_logits(backend, slots.logits, shared_head, slots.labels, teacher, loss_.mix, out);
      return Verdict{weigh(part(answers.labels), out.cross_entropy).view({-1, 1}), out.overlap};
    };
    const Surcharge own = drafter_.variant().score(drafter_, slots, judge, head);
    ops::multiply(backend, {.left = {slots.logits}, .right = {shared_head.weight.t()}, .out = out.grad_hidden});
    out.loss.add_(own.loss);
    out.grad_hidden.add_(own.grad_hidden);
  }
  return all;
}

// The target predicts the token at anchor + k from the one before it.
ops::Teacher Objective::teacher_of(const Tensor& hidden, const Tensor& anchors) const {
  return {hidden, (anchors.unsqueeze(1) + depths_).flatten()};
}

Tensor Objective::weigh(const Tensor& labels, const Tensor& cross_entropy) const {
  const Tensor labelled = (labels >= 0).to(at::kFloat);
  return labelled * (loss_.dpace ? dpace_weights(cross_entropy.view_as(labels), labelled) : decay_);
}

}  // namespace blockdraft
