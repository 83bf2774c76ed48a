// Causal attention within packed rows.
#pragma once

#include "ops/attention/algorithms.h"
#include "ops/packing.h"

namespace blockdraft::ops {

/// q [tokens, heads, d], k and v [tokens, kv heads, d], with any token stride -> contiguous [tokens, heads, d].
/// The scale is d^-1/2, and query head h reads KV head h / (heads / kv heads). Without `algorithm` the tuner picks.
Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, std::optional<AttentionAlgorithm> algorithm = {});

/// Our kernel, for one row of which `q` is only the end. Undefined if the kernel does not take the call.
Tensor fused_attention_after(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                             const Packing& packing);

/// The algorithms to choose among, for a head size that our kernel takes.
std::vector<AttentionAlgorithm> causal_algorithms(const Backend& backend, int64_t head_size);

}  // namespace blockdraft::ops
