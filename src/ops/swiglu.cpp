#include "ops/swiglu.h"

#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

namespace blockdraft::ops {

Tensor swiglu(const Backend& backend, const Tensor& gate_up) {
  backend.fuses("swiglu", false);
  const int64_t width = gate_up.size(1) / 2;
  return at::silu(gate_up.narrow(1, 0, width)).mul_(gate_up.narrow(1, width, width));
}

void swiglu_backward(const Backend& backend, const Tensor& grad_out, const Tensor& gate_up) {
  backend.fuses("swiglu", false);
  const int64_t width = gate_up.size(1) / 2;
  Tensor gate = gate_up.narrow(1, 0, width);
  Tensor up = gate_up.narrow(1, width, width);
  const Tensor grad_activation = grad_out.mul(up);
  at::silu_out(up, gate).mul_(grad_out);
  at::silu_backward_out(gate, grad_activation, gate);
}

}  // namespace blockdraft::ops
