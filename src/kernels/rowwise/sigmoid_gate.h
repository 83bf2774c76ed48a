// The arguments of the kernel for gated attention's output gate.
#pragma once

#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

/// out = x * sigmoid(gate), over [tokens, heads, head_size]. The size and the strides are multiples of 8.
struct SigmoidGate {
  const Bf16* x;
  const Bf16* gate;
  Bf16* out;  // null if the result is quantised
  QuantisedRows quantised;
  int64_t tokens;
  int heads;
  int head_size;
  int64_t gate_token_stride;
  int64_t gate_head_stride;
};
void run(const SigmoidGate& arguments, Stream stream);

}  // namespace blockdraft::kernels
