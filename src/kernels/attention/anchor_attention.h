// The arguments of the drafter's attention kernels: one forward and two backward. ops/attention/anchor_attention.h
// defines which keys each query sees.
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
  AttentionOptions options;
};
void run(const AnchorAttention& arguments, Stream stream);

/// What the kernel for the queries' gradient computes for the kernel for the keys'.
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
