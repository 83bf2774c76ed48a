#include "ops/rope.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/outer.h>

#include "ops/norm_twin.h"

namespace blockdraft::ops {
namespace {

/// A contiguous fp32 copy of `heads`, turned forward (+1) or back (-1).
Tensor rotate(const Tensor& heads, const Tensor& rotation, int direction) {
  const int64_t half = rotation.size(1) / 2;
  const Tensor cos = rotation.narrow(1, 0, half).unsqueeze(1);
  const Tensor sin = rotation.narrow(1, half, half).unsqueeze(1);
  Tensor out = heads.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  const Tensor first = out.narrow(2, 0, half);
  const Tensor second = out.narrow(2, half, half);
  const Tensor first_sin = first.mul(sin);
  first.mul_(cos).addcmul_(second, sin, -direction);
  second.mul_(cos).add_(first_sin, direction);
  return out;
}

}  // namespace

Tensor rotation_table(const Rotary& rotary, const Tensor& positions) {
  const Tensor angles = at::outer(positions, rotary.frequencies);
  const Tensor table = at::cat({angles.cos(), angles.sin()}, 1);
  return rotary.scale == 1 ? table : table.mul_(rotary.scale);
}

Tensor norm_rope(const Backend& backend, const Tensor& heads, const Norm& norm, const Tensor& rotation) {
  backend.fuses("norm_rope", false);
  return rotate(norm.weight.defined() ? twin::rms_norm(heads, norm) : heads, rotation, 1).to(heads.scalar_type());
}

void norm_rope_backward(const Backend& backend, const Tensor& grad_out, const Tensor& heads, const Norm& norm,
                        const Tensor& rotation, const Tensor& grad_heads, Gradient& weight) {
  backend.fuses("norm_rope", false);
  const Tensor grad = rotate(grad_out, rotation, -1);
  grad_heads.copy_(norm.weight.defined() ? twin::rms_norm_backward(grad, heads, norm, weight) : grad);
}

}  // namespace blockdraft::ops
