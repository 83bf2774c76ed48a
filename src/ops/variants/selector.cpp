#include "ops/variants/selector.h"

#include <ATen/TensorOperators.h>

#include "kernels/variants/selector.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/linear.h"
#include "ops/rowwise/embedding_gradient.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

/// What each row gives by itself, as in kernels::SelectorLoss.
struct RowResults {
  Tensor loss;
  Tensor weighted_grad_scores;
  Tensor context;
  Tensor grad_predecessor;
  Tensor grad_projected;
  Tensor weighted_grad_projected;
  Tensor grad_hidden;
};

/// ids [...] -> [..., width] fp32.
Tensor look_up(const Tensor& table, const Tensor& ids) {
  return table.index_select(0, ids.flatten()).to(at::kFloat).unflatten(0, ids.sizes());
}

RowResults loss_reference(const Selector& selector, const Tensor& head, const SelectorRows& rows,
                          const Tensor& projected) {
  const Tensor tokens = rows.candidates.tokens.clamp_min(0);
  const Tensor one_hot = tokens == rows.labels.unsqueeze(1);
  const Tensor predecessor = look_up(selector.predecessors, rows.previous);
  const Tensor successors = look_up(selector.successors, tokens);
  const Tensor context = predecessor * projected;
  const Tensor log_probs = (rows.candidates.logits + (successors * context.unsqueeze(1)).sum(2)).log_softmax(1);

  const Tensor grad = (log_probs.exp() - one_hot.to(at::kFloat)).where(rows.labels.ge(0).unsqueeze(1), 0);
  const Tensor grad_context = (successors * grad.unsqueeze(2)).sum(1);
  const Tensor grad_projected = grad_context * predecessor;
  const Tensor grad_hidden = grad.new_zeros(rows.hidden.sizes());
  for (int64_t i = 0; i < tokens.size(1); ++i) {
    grad_hidden.addcmul_(look_up(head, tokens.select(1, i)), grad.narrow(1, i, 1));
  }
  return {.loss = -log_probs.where(one_hot, 0).sum(1),
          .weighted_grad_scores = grad * rows.weights,
          .context = context,
          .grad_predecessor = grad_context * projected,
          .grad_projected = grad_projected.to(projected.dtype()),
          .weighted_grad_projected = (grad_projected * rows.weights).to(projected.dtype()),
          .grad_hidden = grad_hidden.to(projected.dtype())};
}

void draft_reference(const Selector& selector, const CandidateLogits& candidates, const Tensor& projected,
                     const Tensor& anchors, const Tensor& logits) {
  const auto by_block = [&](const Tensor& rows) { return rows.unflatten(0, {logits.size(0), logits.size(1)}); };
  const Tensor tokens = by_block(candidates.tokens.to(at::kLong));
  const Tensor successors = look_up(selector.successors, tokens).mul_(by_block(projected).unsqueeze(2));
  const Tensor scores = by_block(candidates.logits);
  const Tensor before = scores.logsumexp(2, /*keepdim=*/true);
  Tensor previous = anchors.unsqueeze(1);
  for (int64_t k = 0; k < logits.size(1); ++k) {
    const Tensor own = scores.select(1, k);
    own.add_((successors.select(1, k) * look_up(selector.predecessors, previous)).sum(2));
    previous = tokens.select(1, k).gather(1, own.argmax(1, /*keepdim=*/true));
  }
  logits.scatter_(2, tokens, scores.add_(before - scores.logsumexp(2, /*keepdim=*/true)).to(logits.dtype()));
}

bool fuses(const Backend& backend, const Selector& selector, int64_t count, const Tensor& head = {}) {
  return backend.fuses("selector", count <= kernels::kMaxFusedCandidates &&
                                       in_dense_vectors(selector.predecessors, selector.successors, head));
}

kernels::SelectorScores kernel_scores(const Selector& selector, const CandidateLogits& candidates,
                                      const Tensor& projected) {
  return {.candidates = kernel_candidates(candidates),
          .projected = dense(projected),
          .predecessors = dense(selector.predecessors),
          .successors = dense(selector.successors),
          .rank = static_cast<int>(projected.size(1))};
}

RowResults loss_fused(const Backend& backend, const Selector& selector, const Tensor& head, const SelectorRows& rows,
                      const Tensor& projected) {
  const auto floats_like = [](const Tensor& other) { return other.new_empty(other.sizes(), at::kFloat); };
  RowResults out{.loss = floats_like(rows.labels),
                 .weighted_grad_scores = floats_like(rows.candidates.logits),
                 .context = floats_like(projected),
                 .grad_predecessor = floats_like(projected),
                 .grad_projected = projected.new_empty(projected.sizes()),
                 .weighted_grad_projected = projected.new_empty(projected.sizes()),
                 .grad_hidden = projected.new_empty(rows.hidden.sizes())};
  launch(backend, kernels::SelectorLoss{.scores = kernel_scores(selector, rows.candidates, projected),
                                        .previous = dense(rows.previous),
                                        .labels = dense(rows.labels),
                                        .weights = dense(rows.weights),
                                        .head = dense(head),
                                        .loss = dense(out.loss),
                                        .weighted_grad_scores = dense(out.weighted_grad_scores),
                                        .context = dense(out.context),
                                        .grad_predecessor = dense(out.grad_predecessor),
                                        .grad_projected = dense(out.grad_projected),
                                        .weighted_grad_projected = dense(out.weighted_grad_projected),
                                        .grad_hidden = dense(out.grad_hidden),
                                        .rows = rows.hidden.size(0),
                                        .width = static_cast<int>(head.size(1))});
  return out;
}

}  // namespace

SelectorLoss selector_loss(const Backend& backend, const Selector& selector, const Tensor& head,
                           const SelectorRows& rows, const SelectorGradients& gradients) {
  const int64_t count = rows.hidden.size(0);
  TORCH_CHECK(rows.previous.numel() == count && rows.labels.numel() == count && rows.weights.numel() == count &&
              rows.candidates.tokens.size(0) == count && head.size(1) == rows.hidden.size(1));
  const Tensor projected = linear(backend, rows.hidden, {selector.projection});
  const RowResults results = fuses(backend, selector, rows.candidates.tokens.size(1), head)
                                 ? loss_fused(backend, selector, head, rows, projected)
                                 : loss_reference(selector, head, rows, projected);
  embedding_gradient(backend, rows.candidates.tokens, results.weighted_grad_scores, results.context,
                     gradients.successors);
  embedding_gradient(backend, rows.previous.unsqueeze(1), rows.weights, results.grad_predecessor,
                     gradients.predecessors);
  // These GEMMs are too small to repay quantising their operands.
  gemm(backend, {.left = {results.weighted_grad_projected.t()},
                 .right = {rows.hidden.t()},
                 .out = gradients.projection.sum,
                 .accumulate = gradients.projection.begin_contribution()});
  gemm(backend, {.left = {results.grad_projected},
                 .right = {selector.projection.t()},
                 .out = results.grad_hidden,
                 .accumulate = true});
  return {results.loss, results.grad_hidden};
}

void selector_draft(const Backend& backend, const Selector& selector, const Tensor& hidden, const Tensor& anchors,
                    int64_t count, const Tensor& logits) {
  TORCH_CHECK(logits.dim() == 3 && anchors.numel() == logits.size(0) &&
              hidden.size(0) == logits.size(0) * logits.size(1));
  const CandidateLogits candidates = top_candidates(backend, logits.flatten(0, 1), count);
  const Tensor projected = linear(backend, hidden, {selector.projection});
  if (!fuses(backend, selector, count)) return draft_reference(selector, candidates, projected, anchors, logits);
  const Tensor dense_anchors = anchors.contiguous();
  launch(backend, kernels::SelectorDraft{.scores = kernel_scores(selector, candidates, projected),
                                         .anchors = dense(dense_anchors),
                                         .logits = dense(logits),
                                         .vocabulary = logits.size(2),
                                         .blocks = logits.size(0),
                                         .drafts = static_cast<int>(logits.size(1))});
}

}  // namespace blockdraft::ops
