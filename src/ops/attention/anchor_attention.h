// The drafter's attention: each block sees its own slots, and the context of its own row before its anchor.
#pragma once

#include "ops/attention/algorithms.h"

namespace blockdraft::ops {

/// Both tables ascend. A block whose index equals its row start sees no context; unused blocks have both at `tokens`.
struct Anchors {
  Tensor indices;     // [blocks] int32: the anchor's place among the packed tokens
  Tensor row_starts;  // [blocks] int32: that of its row's first token
  int64_t block_size = 0;
};

struct Visibility {
  int64_t window = 0;   // a slot sees only the tokens and slots less than this many positions away; 0 for no limit
  bool causal = false;  // slot k sees only the slots up to k
};

/// Each [tokens, kv heads, d], with any token stride.
struct KeyValues {
  Tensor keys;
  Tensor values;
};

struct AttentionInputs {
  Tensor queries;  // [blocks * block_size, heads, d], contiguous
  KeyValues block;
  KeyValues context;
  Anchors anchors;
  Visibility visibility;
};

struct Attended {
  Tensor out;          // as the queries
  Tensor log_sum_exp;  // [slots, heads] fp32, in base 2, for the backward pass
};

/// `algorithm` is one of `own_algorithms`. Without it the tuner picks.
Attended anchor_attention(const Backend& backend, const AttentionInputs& inputs,
                          std::optional<AttentionAlgorithm> algorithm = {});

/// Destinations, each with any token stride.
struct AttentionGradients {
  Tensor queries;     // written
  KeyValues block;    // written
  KeyValues context;  // fp32, added to: several calls may share one context
};

/// Gives the same bits on every run.
void anchor_attention_backward(const Backend& backend, const Tensor& grad_out, const AttentionInputs& inputs,
                               const Attended& attended, const AttentionGradients& gradients);

}  // namespace blockdraft::ops
