#include "ops/rowwise/sigmoid_gate.h"

#include "kernels/rowwise/sigmoid_gate.h"
#include "ops/launch.h"

namespace blockdraft::ops {

Activation sigmoid_gate(const Backend& backend, const Tensor& x, const Tensor& gate, Scaling scaling) {
  TORCH_CHECK(x.dim() == 3 && x.sizes() == gate.sizes() && gate.stride(2) == 1);
  const bool aligned =
      (x.size(2) | gate.stride(0) | gate.stride(1) | gate.storage_offset() | x.storage_offset()) % 8 == 0;
  if (!backend.fuses("sigmoid_gate", aligned)) return (x * gate.sigmoid()).flatten(1);
  Activation out = allocate_activation(backend, x.size(0), x.size(1) * x.size(2), scaling);
  launch(backend, kernels::SigmoidGate{.x = dense(x),
                                       .gate = Pointer(gate),
                                       .out = dense(out.values),
                                       .quantised = destination_of(out.quantised),
                                       .tokens = x.size(0),
                                       .heads = static_cast<int>(x.size(1)),
                                       .head_size = static_cast<int>(x.size(2)),
                                       .gate_token_stride = gate.stride(0),
                                       .gate_head_stride = gate.stride(1)});
  return out;
}

}  // namespace blockdraft::ops
