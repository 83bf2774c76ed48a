// Attention of a step's rows to the cache. Blocks share out each sequence's keys, and a second kernel merges them.
#pragma once

#include "kernels/decode/kv_cache.h"

namespace blockdraft::kernels {

/// Keys that a block takes at a time, and the most query heads of all nodes that it serves.
constexpr int kCachedKeyTile = 64;
constexpr int kCachedRowTile = 64;
constexpr int kMaxKeySplits = 32;

struct CachedAttention {
  const Bf16* queries;  // [rows, heads, head size], which is 64, 128 or 256
  const Bf16* layer;
  KvShape shape;
  Step step;
  int heads;
  int window;
  bool causal;
  int splits;
  float* partial_out;  // [rows * heads, splits, head size], if there are several splits
  float* partial_lse;  // [rows * heads, splits], in base 2
  Bf16* out;
};
void run(const CachedAttention& arguments, Stream stream);

}  // namespace blockdraft::kernels
