// The target's frozen output head, fused with the cross-entropy loss and its gradient.
#pragma once

#include "ops/gemm/linear.h"
#include "ops/gemm/wide_gemm.h"
#include "ops/loss/candidates.h"

namespace blockdraft::ops {

struct Head {
  Head(const Linear& layer);
  /// If the backend's precision is FP8, this also makes a quantised copy for each GEMM.
  static Head for_training(const Backend& backend, const Linear& layer, int64_t samples = 0);

  bool in_fp8() const { return centre.defined(); }

  Tensor weight;  // [V, H], unquantised
  WeightFormat format;
  int64_t samples = 0;  // if any, the backward pass is no GEMM, but sums so many terms of each row; see terms.h
  /// The weight's mean row, [H], which is subtracted before quantising. It is large in trained heads and shifts all
  /// logits of a token alike, which the softmax ignores, so it would only waste FP8's precision.
  Tensor centre;
  Operand rows;     // weight - centre
  Operand columns;  // its transpose, unless the head has `samples`
};

/// Writes hidden W^T into `logits`. In FP8 a row's logits are all shifted alike.
void head_logits(const Backend& backend, const Tensor& hidden, const Head& head, const Tensor& logits);

/// The gradient of the hidden states, [rows, H], from that of their logits. It never multiplies in FP8.
Tensor head_backward(const Backend& backend, const Tensor& grad_logits, const Head& head);

struct HeadLoss {
  Tensor loss;                 // [rows] fp32
  Tensor best;                 // [rows] int32: the likeliest token, the lowest of equals
  Tensor grad_hidden;          // [rows, H]: of each row's own loss, so that the caller can weight rows afterwards
  CandidateLogits candidates;  // if any were asked for; in FP8 a row's logits are all shifted alike
};

/// Cross-entropy of hidden [rows, H] against labels [rows] int32. A row with a negative label gives zeros. The
/// logits of all the rows exist at once: in `scratch` if that is given, which is as `allocate_logits` makes it. It also
/// finds so many `candidates` as `top_candidates` would. On Hopper, a head with `samples` may have its GEMM do most of
/// the softmax.
HeadLoss head_loss(const Backend& backend, const Tensor& hidden, const Head& head, const Tensor& labels,
                   int64_t candidates = 0, const Tensor& scratch = {}, Fuse fuse = Fuse::kIfFaster);

/// The likeliest token of each row, [rows] int32, the lowest of equals. Logits exist for `chunk_rows` at a time.
Tensor head_argmax(const Backend& backend, const Tensor& hidden, const Head& head, int64_t chunk_rows);

}  // namespace blockdraft::ops
