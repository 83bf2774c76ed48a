// The arguments of the target's attention kernel.
#pragma once

#include "kernels/attention/heads.h"
#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

/// Each token sees its own row up to itself, as far back as the window reaches.
struct CausalAttention {
  Heads<const Bf16> queries;
  KeyValueHeads<const Bf16> context;
  const int32_t* positions;  // [tokens], from 0 in each row
  const float* sinks;        // [heads], optional: one more logit in each softmax, with no value
  Bf16* out;                 // [tokens, heads, head_size]
  int tokens;
  int earlier;  // keys that come before those of the tokens. With any, the tokens are one row
  int window;   // more than any distance, if there is no limit
  int heads;
  int kv_heads;
  int head_size;  // 64, 128, 256 or 512
  AttentionOptions options;
  QuantisedRows quantised;  // in place of `out`, with a scale for each block. Heads must hold whole blocks
};
void run(const CausalAttention& arguments, Stream stream);

}  // namespace blockdraft::kernels
