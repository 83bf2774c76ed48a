// Causal attention within packed rows.
#pragma once

#include "ops/attention/algorithms.h"
#include "ops/gemm/linear.h"
#include "ops/packing.h"

namespace blockdraft::ops {

/// What a token's softmax runs over, besides being causal.
struct AttentionPattern {
  int64_t window = 0;  // a token sees those less than this many positions back, or with 0 all
  Tensor sinks;        // optional, [heads] fp32: one more logit, which has no value
};

/// q [tokens, heads, d], k and v [tokens, kv heads, d], with any token stride -> contiguous [tokens, heads, d].
/// The scale is d^-1/2, and query head h reads KV head h / (heads / kv heads). Without `algorithm` the tuner picks.
Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, const AttentionPattern& pattern = {},
                        std::optional<AttentionAlgorithm> algorithm = {});

/// The same as [tokens, heads * d], for a layer whose input has this `scaling`. Our kernel quantises by blocks if a
/// head holds whole ones. It cannot by rows, since a tile has the queries of only one KV head.
Activation causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                            const Packing& packing, const AttentionPattern& pattern, Scaling scaling,
                            std::optional<AttentionAlgorithm> algorithm = {});

// In the next three, a row of queries is only the end of its row of keys.

/// The reference implementation for one row.
Tensor attend_in_row(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionPattern& pattern);

/// Our kernel for one row, if it takes the call. -> [tokens, heads * d]
std::optional<Activation> fused_attention_after(const Backend& backend, const Tensor& q, const Tensor& k,
                                                const Tensor& v, const Packing& packing,
                                                const AttentionPattern& pattern, Scaling scaling = Scaling::kNone);

/// PyTorch's flash attention.
Tensor flash_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& query_bounds,
                       const Tensor& key_bounds, const AttentionPattern& pattern);
bool flash_attention_takes(at::Device device, int64_t head_size);

/// The algorithms to choose among, for a head size that our kernel takes.
std::vector<AttentionAlgorithm> causal_algorithms(const Backend& backend, int64_t head_size);

}  // namespace blockdraft::ops
