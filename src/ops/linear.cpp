#include "ops/linear.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

namespace blockdraft::ops {

Tensor linear(const Backend& backend, const Tensor& x, const Linear& layer) {
  backend.fuses("linear", false);
  return layer.bias.defined() ? at::addmm(layer.bias, x, layer.weight.t()) : at::mm(x, layer.weight.t());
}

Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer) {
  backend.fuses("linear", false);
  return at::mm(grad_out, layer.weight);
}

void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight) {
  backend.fuses("linear", false);
  if (x.scalar_type() != at::kFloat) return weight.add(at::mm(grad_out.t(), x));
  weight.sum.addmm_(grad_out.t(), x, /*beta=*/weight.begin_contribution() ? 1 : 0);
}

}  // namespace blockdraft::ops
