// The keys and values of sequences that are being decoded.
#pragma once

#include "kernels/decode/kv_cache.h"
#include "ops/attention/anchor_attention.h"
#include "ops/decode/step.h"

namespace blockdraft::ops {

/// [layers, 2, max_sequences, kv heads, capacity, d], keys first. It starts out as garbage, and no op reads what none
/// wrote.
Tensor new_kv_cache(const Backend& backend, int64_t layers, int64_t max_sequences, int64_t kv_heads, int64_t capacity,
                    int64_t head_size);

/// The shape of a cache, or of one of its layers.
kernels::KvShape kv_shape(const Tensor& cache);

/// Appends `rows`, [S * W, kv heads, d], to one layer of a cache: W of them after each sequence's current length.
void store_key_values(const Backend& backend, const Tensor& layer, const Places& places, const KeyValues& rows);

/// In every layer, keeps only the nodes on each sequence's path, [S, kPathLength]. They are moved to consecutive
/// positions, starting at the sequence's length.
void keep_path(const Backend& backend, const Tensor& cache, const Places& places, const Tensor& paths);

}  // namespace blockdraft::ops
