// Causal self-attention with grouped KV heads and RoPE.
#pragma once

#include "target/layers/sublayer.h"

namespace blockdraft {

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t rotary = 0;  // an index into TargetConfig::rotaries
  int64_t window = 0;  // a token sees those less than this many positions back; 0 for no limit
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  bool qk_gains = true;    // whether those norms have any
  bool gated = false;      // q_proj also gives a sigmoid gate for each head's output
  bool gate_proj = false;  // a projection of its own gives that gate

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
