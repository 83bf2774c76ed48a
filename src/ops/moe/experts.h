// A mixture of gated experts.
#pragma once

#include "ops/rowwise/swiglu.h"

namespace blockdraft::ops {

/// On Hopper, matrices in FP8 multiply activations that are quantised by rows, unless the tokens are few. Otherwise
/// they, and matrices in four bits, are dequantised a tile at a time. Both may have biases.
struct Experts {
  Linear gate_up;  // [experts * 2 * width, H]: each expert's gate rows, then its up rows
  Linear down;     // [experts * H, width]
  int64_t chosen = 0;
  bool renormalise = false;
  Glu activation = Glu::kSwiGlu;
  Tensor scales;  // optional, [experts] fp32: of each one's output
};

/// An expert that every token passes through, if there is one: sigmoid(gate) * out is added to the result.
struct SharedExpert {
  Tensor out;   // [tokens, H]
  Tensor gate;  // [tokens, 1]
};

/// x [tokens, H] passes through the `chosen` experts with the largest router_logits [tokens, experts], the earliest
/// among equals. Their outputs are weighted by the softmax over all experts, or over the chosen if `renormalise`.
Tensor mix_experts(const Backend& backend, const Tensor& x, const Tensor& router_logits, const Experts& experts,
                   const SharedExpert& shared = {});

}  // namespace blockdraft::ops
