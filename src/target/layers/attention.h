// Causal self-attention with grouped KV heads and RoPE.
#pragma once

#include "target/layers/sublayer.h"

namespace blockdraft {

struct AttentionSpec {
  /// Where a sigmoid gate for each head's output comes from.
  enum Gate : uint8_t { kNoGate, kGateInQProj, kGateProj };

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t rotary = 0;                   // an index into TargetConfig::rotaries
  std::optional<int64_t> query_rotary;  // if the queries have their own
  int64_t window = 0;                   // a token sees those less than this many positions back; 0 for no limit
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  bool qk_gains = true;  // whether those norms have any
  bool v_norm = false;   // has no gain
  bool v_proj = true;    // without it, the values are k_proj's output
  bool sinks = false;
  Gate gate = kNoGate;

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
