// The reference implementation of anchor attention. Callers use ops/attention/anchor_attention.h.
#pragma once

#include "ops/attention/anchor_attention.h"

namespace blockdraft::ops::reference {

Attended anchor_attention(const AttentionInputs& inputs);

void anchor_attention_backward(const Tensor& grad_out, const AttentionInputs& inputs, const Attended& attended,
                               const AttentionGradients& gradients);

}  // namespace blockdraft::ops::reference
