// Attention of a decoding step's tokens to the KV cache. Each sequence's keys are split over several thread blocks,
// whose results a second kernel merges.
#pragma once

#include "kernels/decode/kv_cache.h"

namespace blockdraft::kernels {

/// The keys that a thread block takes at a time, and the most queries (nodes x heads) that it serves.
constexpr int kCachedKeyTile = kPageTokens;
constexpr int kCachedRowTile = 64;
constexpr int kMaxKeySplits = 32;

struct CachedAttention {
  const Bf16* queries;  // [rows, heads, head size], which is 64, 128 or 256
  const Bf16* layer;
  KvLayout layout;
  Step step;
  int heads;
  int window;
  bool causal;
  int path_window;  // how many of the last nodes on its path a node sees
  int splits;
  float* partial_out;  // [rows * heads, splits, head size], if there are several splits
  float* partial_lse;  // [rows * heads, splits], in base 2
  Bf16* out;
};
void run(const CachedAttention& arguments, Stream stream);

}  // namespace blockdraft::kernels
