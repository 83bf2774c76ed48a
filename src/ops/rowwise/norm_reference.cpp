#include "ops/rowwise/norm_reference.h"

#include <ATen/ops/linalg_vector_norm.h>

namespace blockdraft::ops::reference {
namespace {

/// x / rms(x) in fp32, and 1 / rms(x).
std::pair<Tensor, Tensor> normalise(const Tensor& x, double eps) {
  const Tensor floats = x.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  const Tensor inverse_rms =
      at::linalg_vector_norm(floats, 2, -1, /*keepdim=*/true).square_().div_(x.size(-1)).add_(eps).rsqrt_();
  return {floats.mul_(inverse_rms), inverse_rms};
}

Tensor gain_of(const Norm& norm) { return norm.weight.to(at::kFloat).add(norm.plus_one ? 1 : 0); }

}  // namespace

Tensor rms_norm(const Tensor& x, const Norm& norm) {
  const Tensor unit = normalise(x, norm.eps).first;
  if (norm.plus_one) return unit.mul_(gain_of(norm)).to(x.scalar_type());
  return unit.to(x.scalar_type()).mul_(norm.weight);
}

Tensor rms_norm_backward(const Tensor& grad_out, const Tensor& x, const Norm& norm, Gradient& weight) {
  const auto [unit, inverse_rms] = normalise(x, norm.eps);
  const Tensor gain = gain_of(norm);
  const Tensor grad = grad_out.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  const Tensor grad_gain = grad.mul(unit);
  weight.add(grad_gain.flatten(0, -2).sum(0));
  const Tensor along_unit = grad_gain.mul_(gain).mean(-1, /*keepdim=*/true);
  return grad.mul_(gain).sub_(unit.mul_(along_unit)).mul_(inverse_rms);
}

}  // namespace blockdraft::ops::reference
