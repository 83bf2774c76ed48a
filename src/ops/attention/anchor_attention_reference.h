// Anchor attention in plain ATen. Callers use ops/attention/anchor_attention.h.
#pragma once

#include "ops/attention/anchor_attention.h"

namespace blockdraft::ops::twin {

Attended anchor_attention(const AttentionInputs& inputs);

void anchor_attention_backward(const Tensor& grad_out, const AttentionInputs& inputs, const Attended& attended,
                               const AttentionGradients& gradients);

}  // namespace blockdraft::ops::twin
