#include "drafter/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

namespace blockdraft {

double default_gamma(int64_t block_size) {
  const auto size = static_cast<double>(block_size);
  if (size <= 10) return size / 2;
  return size <= 16 ? 5 + (size - 10) / 3 : size * 7 / 16;
}

Objective::Objective(const Drafter& drafter, double gamma, int64_t head_rows)
    : drafter_(drafter),
      head_(ops::Head::for_training(drafter.backend(), drafter.vocabulary().head)),
      head_rows_(head_rows) {
  const Tensor depth = at::arange(drafter.config().block_size - 1, at::kFloat);
  decay_ = (depth * (gamma > 0 ? -1 / gamma : 0)).exp().to(drafter.backend().device());
}

Tensor Objective::score(const Tensor& hidden, const Tensor& labels, const Tensor& totals) const {
  const ops::HeadLoss head =
      ops::head_loss(drafter_.backend(), drafter_.predicting_slots(hidden), head_, labels.flatten(), head_rows_);
  const Tensor labelled = (labels >= 0).to(at::kFloat);
  const Tensor weights = labelled * decay_;
  const Tensor correct = (head.best.view_as(labels) == labels).to(at::kFloat);
  totals.add_(at::stack({weights * head.loss.view_as(labels), weights, correct, labelled}).sum({1, 2}));

  const Tensor grad_hidden = at::empty_like(hidden).unflatten(0, {labels.size(0), -1});
  grad_hidden.select(1, 0).zero_();
  Tensor predicting = grad_hidden.slice(1, 1);
  at::mul_out(predicting, head.grad_hidden.view_as(predicting), weights.unsqueeze(2));
  return grad_hidden.flatten(0, 1);
}

}  // namespace blockdraft
