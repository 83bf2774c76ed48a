#include "ops/rowwise/swiglu.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "kernels/rowwise/swiglu.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

bool kernel_takes(const Tensor& gate_up) {
  TORCH_CHECK(gate_up.dim() == 2 && gate_up.size(1) % 2 == 0);
  return in_dense_vectors(gate_up) && gate_up.size(1) % 16 == 0;
}

}  // namespace

Tensor glu_reference(const Tensor& gate_up, Glu kind) {
  const std::vector<Tensor> halves = gate_up.chunk(2, 1);
  if (kind == Glu::kSwiGlu) return at::silu(halves[0]).mul_(halves[1]);
  if (kind == Glu::kGeGlu) return at::gelu(halves[0], "tanh").mul_(halves[1]);
  const Tensor gate = halves[0].clamp_max(kernels::kGluLimit);
  return gate.mul(kernels::kGluSlope)
      .sigmoid_()
      .mul_(gate)
      .mul_(halves[1].clamp(-kernels::kGluLimit, kernels::kGluLimit).add_(1));
}

Tensor swiglu(const Backend& backend, const Tensor& gate_up) { return swiglu(backend, gate_up, Scaling::kNone).values; }

Activation swiglu(const Backend& backend, const Tensor& gate_up, Scaling scaling, Glu kind) {
  const int64_t rows = gate_up.size(0);
  const int64_t width = gate_up.size(1) / 2;
  if (!backend.fuses("swiglu", kernel_takes(gate_up))) return glu_reference(gate_up, kind);
  Activation out = allocate_activation(backend, rows, width, scaling);
  launch(backend, kernels::SwiGlu{.gate_up = dense(gate_up),
                                  .out = dense(out.values),
                                  .quantised = destination_of(out.quantised),
                                  .rows = rows,
                                  .width = width,
                                  .kind = kind});
  return out;
}

Activation swiglu_backward(const Backend& backend, const Tensor& grad_out, const Tensor& gate_up, Scaling scaling) {
  const int64_t rows = gate_up.size(0);
  const int64_t width = gate_up.size(1) / 2;
  TORCH_CHECK(grad_out.sizes() == at::IntArrayRef({rows, width}) && scaling != Scaling::kBlocks);
  if (backend.fuses("swiglu", kernel_takes(gate_up) && in_dense_vectors(grad_out))) {
    Activation out = scaling == Scaling::kNone ? gate_up : allocate_activation(backend, rows, 2 * width, scaling);
    launch(backend, kernels::SwiGluBackward{.grad_out = dense(grad_out),
                                            .gate_up = dense(gate_up),
                                            .quantised = destination_of(out.quantised),
                                            .rows = rows,
                                            .width = width});
    return out;
  }
  Tensor gate = gate_up.narrow(1, 0, width);
  Tensor up = gate_up.narrow(1, width, width);
  const Tensor grad_activation = grad_out.mul(up);
  at::silu_out(up, gate).mul_(grad_out);
  at::silu_backward_out(gate, grad_activation, gate);
  return gate_up;
}

}  // namespace blockdraft::ops
