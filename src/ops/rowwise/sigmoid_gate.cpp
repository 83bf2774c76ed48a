#include "ops/rowwise/sigmoid_gate.h"

#include "kernels/rowwise/sigmoid_gate.h"
#include "ops/launch.h"

namespace blockdraft::ops {

Tensor sigmoid_gate(const Backend& backend, const Tensor& x, const Tensor& gate) {
  TORCH_CHECK(x.dim() == 3 && x.sizes() == gate.sizes() && gate.stride(2) == 1);
  const bool aligned =
      (x.size(2) | gate.stride(0) | gate.stride(1) | gate.storage_offset() | x.storage_offset()) % 8 == 0;
  if (!backend.fuses("sigmoid_gate", aligned)) return x * gate.sigmoid();
  Tensor out = x.new_empty(x.sizes());
  launch(backend, kernels::SigmoidGate{.x = dense(x),
                                       .gate = Pointer(gate),
                                       .out = dense(out),
                                       .tokens = x.size(0),
                                       .heads = static_cast<int>(x.size(1)),
                                       .head_size = static_cast<int>(x.size(2)),
                                       .gate_token_stride = gate.stride(0),
                                       .gate_head_stride = gate.stride(1)});
  return out;
}

}  // namespace blockdraft::ops
