// Attention of a decoding step's tokens to the KV cache. Each sequence's keys are split over several thread blocks,
// whose results a second kernel merges.
#pragma once

#include "kernels/decode/kv_cache.h"

namespace blockdraft::kernels {

/// The keys that a thread block takes at a time, which lie in one page. It serves as many queries (nodes x heads).
constexpr int cached_tile(int head_size) { return head_size > 256 ? kPageTokens / 2 : kPageTokens; }
constexpr int kMaxKeySplits = 32;

struct CachedAttention {
  const Bf16* queries;  // [rows, heads, head size], which is 64, 128, 256 or 512
  const Bf16* layer;
  KvLayout layout;
  Step step;
  int heads;
  int window;
  bool causal;
  const float* sinks;  // [heads], optional
  int splits;
  float* partial_out;  // [rows * heads, splits, head size], if there are several splits
  float* partial_lse;  // [rows * heads, splits], in base 2
  Bf16* out;
};
void run(const CachedAttention& arguments, Stream stream);

}  // namespace blockdraft::kernels
