// Causal attention within packed rows.
#pragma once

#include "ops/backend.h"
#include "ops/packing.h"

namespace blockdraft::ops {

/// q [tokens, heads, d], k and v [tokens, kv heads, d], with any token stride -> contiguous [tokens, heads, d].
/// The scale is d^-1/2, and query head h reads KV head h / (heads / kv heads).
/// Say if the shapes are `recurring`, as in training: cuDNN compiles a plan for each, which a batch of prompts never
/// repays.
Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, bool recurring = false);

}  // namespace blockdraft::ops
