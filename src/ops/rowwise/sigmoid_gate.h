// The output gate of gated attention.
#pragma once

#include "ops/backend.h"

namespace blockdraft::ops {

/// x * sigmoid(gate), both [tokens, heads, d]. x is contiguous; gate may have any token and head strides.
Tensor sigmoid_gate(const Backend& backend, const Tensor& x, const Tensor& gate);

}  // namespace blockdraft::ops
