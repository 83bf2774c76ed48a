#include "ops/rowwise/rope.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/outer.h>

#include "kernels/rowwise/rope.h"
#include "ops/rowwise/norm_reference.h"
#include "ops/vectors.h"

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

bool kernel_takes(const Tensor& heads, const Norm& norm, const Tensor& rotation) {
  TORCH_CHECK(heads.dim() == 3 && rotation.size(0) == heads.size(0) && rotation.size(1) <= heads.size(2));
  TORCH_CHECK(!norm.weight.defined() || norm.weight.numel() == heads.size(2));
  return in_vectors(heads) && in_vectors(norm.weight) && heads.size(2) <= kernels::kMaxRopeHeadSize;
}

kernels::RopeInputs inputs_of(const Tensor& heads, const Norm& norm, const Tensor& rotation) {
  return {.heads = Pointer(heads),
          .token_stride = heads.stride(0),
          .head_stride = heads.stride(1),
          .gain = kernel_gain(norm),
          .rotation = dense(rotation),
          .tokens = heads.size(0),
          .count = heads.size(1),
          .size = heads.size(2),
          .rotated = rotation.size(1)};
}

}  // namespace

Tensor rotation_table(const Rotary& rotary, const Tensor& positions) {
  const Tensor angles = at::outer(positions, rotary.frequencies);
  const Tensor table = at::cat({angles.cos(), angles.sin()}, 1);
  if (const auto [rate, period] = rotary.growth; rate != 0) {
    table.mul_(positions.floor_divide(period).to(at::kFloat).log1p_().mul_(rate).add_(1).unsqueeze(1));
  }
  return rotary.scale == 1 ? table : table.mul_(rotary.scale);
}

Tensor norm_rope(const Backend& backend, const Tensor& heads, const Norm& norm, const Tensor& rotation) {
  if (!backend.fuses("norm_rope", kernel_takes(heads, norm, rotation))) {
    return rotate(norm.weight.defined() ? reference::rms_norm(heads, norm) : heads, rotation, 1)
        .to(heads.scalar_type());
  }
  Tensor out = heads.new_empty(heads.sizes());
  launch(backend, kernels::NormRope{.in = inputs_of(heads, norm, rotation), .out = dense(out)});
  return out;
}

void norm_rope_backward(const Backend& backend, const Tensor& grad_out, const Tensor& heads, const Norm& norm,
                        const Tensor& rotation, const Tensor& grad_heads, Gradient& weight) {
  TORCH_CHECK(grad_out.sizes() == heads.sizes() && grad_heads.sizes() == heads.sizes());
  const bool aligned = in_dense_vectors(grad_out) && in_vectors(grad_heads);
  if (!backend.fuses("norm_rope", kernel_takes(heads, norm, rotation) && aligned)) {
    const Tensor grad = rotate(grad_out, rotation, -1);
    grad_heads.copy_(norm.weight.defined() ? reference::rms_norm_backward(grad, heads, norm, weight) : grad);
    return;
  }
  const bool in_fp32 = grad_out.scalar_type() == at::kFloat;
  const Tensor shares = rotation.new_empty({resident_blocks(backend, 4, heads.size(0)), heads.size(2)});
  launch(backend, kernels::NormRopeBackward{.in = inputs_of(heads, norm, rotation),
                                            .grad_out = dense(in_fp32 ? Tensor() : grad_out),
                                            .fp32_grad_out = dense(in_fp32 ? grad_out : Tensor()),
                                            .grad_heads = strided(grad_heads),
                                            .grad_token_stride = grad_heads.stride(0),
                                            .grad_gain = dense(shares),
                                            .blocks = shares.size(0)});
  if (norm.weight.defined()) add_shares(backend, shares, weight);
}

}  // namespace blockdraft::ops
