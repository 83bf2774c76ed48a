#include "ops/norm.h"

#include "ops/norm_twin.h"

namespace blockdraft::ops {

Normed add_rms_norm(const Backend& backend, const Tensor& x, const Tensor& update, const Norm& norm) {
  backend.fuses("add_rms_norm", false);
  const Tensor sum = update.defined() ? x.add(update) : x;
  return {sum, twin::rms_norm(sum, norm)};
}

Tensor add_rms_norm_backward(const Backend& backend, const Tensor& grad_out, const Tensor& grad_sum, const Tensor& sum,
                             const Norm& norm, Gradient& weight) {
  backend.fuses("add_rms_norm", false);
  const Tensor grad = twin::rms_norm_backward(grad_out, sum, norm, weight);
  if (grad_sum.defined()) grad.add_(grad_sum);
  return grad.to(sum.scalar_type());
}

}  // namespace blockdraft::ops
