// The drafter's attention. ops/attention/anchor_attention.h says who sees whom; the kernels are in attention/.
#pragma once

#include "kernels/attention/heads.h"

namespace blockdraft::kernels {

struct AnchorAttention {
  Heads<const Bf16> queries;
  KeyValueHeads<const Bf16> block;
  KeyValueHeads<const Bf16> context;
  const int32_t* anchors;     // [blocks]
  const int32_t* row_starts;  // [blocks]
  Bf16* out;                  // [slots, heads, head_size]
  float* log_sum_exp;         // [slots, heads]
  int blocks;
  int block_size;
  int tokens;
  int heads;
  int kv_heads;
  int head_size;  // 64 or 128
  int window;     // more than any distance, if there is no limit
  bool causal;
  AttentionCard card;
};
void run(const AnchorAttention& arguments, Stream stream);

/// What the first half of the backward pass leaves for the second.
struct AttentionNotes {
  float* mean_grads;  // [slots, heads]: the dot product of an output and its gradient
  Span* visible;      // [2, slots]: the tokens, then the slots, that each slot sees
};

struct AnchorAttentionQueryGradients {
  AnchorAttention forward;
  const Bf16* grad_out;
  AttentionNotes notes;  // written
  Heads<Bf16> grad_queries;
};
void run(const AnchorAttentionQueryGradients& arguments, Stream stream);

struct AnchorAttentionKeyGradients {
  static constexpr int kKeysPerTile = 128;

  AnchorAttention forward;
  const Bf16* grad_out;
  AttentionNotes notes;
  int32_t* turns;  // [tiles of the context, kv heads], zero
  KeyValueHeads<Bf16> grad_block;
  KeyValueHeads<float> grad_context;  // added to
};
void run(const AnchorAttentionKeyGradients& arguments, Stream stream);

}  // namespace blockdraft::kernels
