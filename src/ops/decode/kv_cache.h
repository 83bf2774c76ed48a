// The keys and values of sequences that are being decoded, in pages that any sequence may hold and several may share.
#pragma once

#include "kernels/decode/kv_cache.h"
#include "ops/attention/anchor_attention.h"
#include "ops/decode/step.h"

namespace blockdraft::ops {

using kernels::kPageTokens;

/// [layers, 2, pages, kv heads, kPageTokens, d], keys first. It starts out as garbage, and no op reads what none wrote.
Tensor new_kv_cache(const Backend& backend, int64_t layers, int64_t pages, int64_t kv_heads, int64_t head_size);

/// Of a cache, or of one of its layers.
kernels::KvLayout kv_layout(const Tensor& cache, const Places& places);

/// Copies of the tokens at `places`, each [S, kv heads, d], from one layer of a cache.
KeyValues read_key_values(const Backend& backend, const Tensor& layer, const Places& places);

/// Appends `rows`, [S * W, kv heads, d], to one layer of a cache: W of them after each sequence's current length.
void store_key_values(const Backend& backend, const Tensor& layer, const Places& places, const KeyValues& rows);

/// In every layer, keeps only the nodes on each sequence's path, [S, kPathLength]. They are moved to consecutive
/// positions, starting at the sequence's length.
void keep_path(const Backend& backend, const Tensor& cache, const Places& places, const Tensor& paths);

}  // namespace blockdraft::ops
