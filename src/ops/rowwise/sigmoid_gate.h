// The output gate of gated attention.
#pragma once

#include "ops/gemm/linear.h"

namespace blockdraft::ops {

/// x * sigmoid(gate), both [tokens, heads, d] -> [tokens, heads * d], for a layer whose input has this `scaling`. x is
/// contiguous; gate may have any token and head strides.
Activation sigmoid_gate(const Backend& backend, const Tensor& x, const Tensor& gate, Scaling scaling = Scaling::kNone);

}  // namespace blockdraft::ops
