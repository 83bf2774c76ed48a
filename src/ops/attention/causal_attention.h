// Causal attention within packed rows.
#pragma once

#include "ops/attention/algorithms.h"
#include "ops/packing.h"

namespace blockdraft::ops {

/// q [tokens, heads, d], k and v [tokens, kv heads, d], with any token stride -> contiguous [tokens, heads, d].
/// The scale is d^-1/2, and query head h reads KV head h / (heads / kv heads). A token sees those less than `window`
/// positions back, or with 0 all. Without `algorithm` the tuner picks.
Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, int64_t window = 0, std::optional<AttentionAlgorithm> algorithm = {});

/// Our kernel, for one row of which `q` is only the end. Undefined if the kernel does not take the call.
Tensor fused_attention_after(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                             const Packing& packing, int64_t window);

/// [queries, keys] bool, for queries that are the end of the keys' row.
Tensor causal_mask(int64_t queries, int64_t keys, int64_t window, at::Device device);

/// PyTorch's flash attention, for rows of queries that are the ends of the keys' rows.
Tensor flash_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& query_bounds,
                       const Tensor& key_bounds, int64_t window);

/// The algorithms to choose among, for a head size that our kernel takes.
std::vector<AttentionAlgorithm> causal_algorithms(const Backend& backend, int64_t head_size);

}  // namespace blockdraft::ops
