// DFlash 2's selector, which rescores a slot's likeliest tokens by the token before it:
//   context = predecessors[previous] * (projection hidden),   score(token) = logit(token) + successors[token] . context
#pragma once

#include "ops/gradient.h"
#include "ops/loss/candidates.h"

namespace blockdraft::ops {

struct Selector {
  Tensor predecessors;  // [V, rank]
  Tensor successors;    // [V, rank]
  Tensor projection;    // [rank, H]
};

struct SelectorGradients {
  Gradient& predecessors;
  Gradient& successors;
  Gradient& projection;
};

/// Each row is one slot that predicts a token.
struct SelectorRows {
  Tensor hidden;               // [rows, H]
  Tensor previous;             // [rows] int32: the token before the label
  Tensor labels;               // [rows] int32; a negative one gives zeros
  Tensor weights;              // [rows, 1] fp32
  CandidateLogits candidates;  // found with these labels; a row's logits may all be shifted alike
};

struct SelectorLoss {
  Tensor loss;         // [rows] fp32
  Tensor grad_hidden;  // [rows, H]: of each row's own loss, through both the projection and the logits
};

/// The cross-entropy of the scores among each row's candidates, whose logits came from `head` [V, H]. Contributes the
/// gradients of the weighted sum of the losses.
SelectorLoss selector_loss(const Backend& backend, const Selector& selector, const Tensor& head,
                           const SelectorRows& rows, const SelectorGradients& gradients);

/// Adjusts contiguous logits [blocks, drafts, V] in place from left to right, each slot's by the best token of the slot
/// before it. hidden is [blocks * drafts, H], and anchors [blocks] int32 holds their tokens.
///
/// The `count` candidates' logits become their scores, shifted to keep their total probability. So every other token
/// keeps its own, which a tree can still use, and none of them can become the likeliest.
void selector_draft(const Backend& backend, const Selector& selector, const Tensor& hidden, const Tensor& anchors,
                    int64_t count, const Tensor& logits);

}  // namespace blockdraft::ops
