#include "ops/anchor_attention.h"

#include "ops/anchor_attention_twin.h"

namespace blockdraft::ops {

Attended anchor_attention(const Backend& backend, const AttentionInputs& inputs) {
  backend.fuses("anchor attention", false);
  return twins::anchor_attention(inputs);
}

void anchor_attention_backward(const Backend& backend, const Tensor& grad_out, const AttentionInputs& inputs,
                               const Attended& attended, const AttentionGradients& gradients) {
  backend.fuses("anchor attention backward", false);
  twins::anchor_attention_backward(grad_out, inputs, attended, gradients);
}

}  // namespace blockdraft::ops
