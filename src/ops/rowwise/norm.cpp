#include "ops/rowwise/norm.h"

#include "base/arithmetic.h"
#include "ops/rowwise/norm_reference.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

/// `others` are optional, and shaped like x.
template <class... Tensors>
bool kernel_takes(const Norm& norm, const Tensor& x, const Tensors&... others) {
  TORCH_CHECK(x.dim() == 2 && norm.weight.numel() == x.size(1) &&
              ((!others.defined() || others.sizes() == x.sizes()) && ...));
  return in_dense_vectors(norm.weight, x, others...) && x.size(1) <= kernels::kMaxNormWidth;
}

}  // namespace

kernels::Gain kernel_gain(const Norm& norm) {
  return {.weight = dense(norm.weight), .eps = static_cast<float>(norm.eps), .plus_one = norm.plus_one};
}

Normed add_rms_norm(const Backend& backend, const Tensor& x, const Tensor& update, const Norm& norm, Scaling scaling,
                    bool only_quantised) {
  if (!backend.fuses("add_rms_norm", kernel_takes(norm, x, update))) {
    const Tensor sum = update.defined() ? x.add(update) : x;
    const Tensor out = reference::rms_norm(sum, norm);
    return {sum, out, scaling == Scaling::kNone ? Operand{} : quantise(backend, out, scaling)};
  }
  Normed normed{.sum = update.defined() ? x.new_empty(x.sizes()) : x,
                .out = only_quantised && scaling != Scaling::kNone ? Tensor() : x.new_empty(x.sizes()),
                .quantised = allocate_quantised(backend, x.size(0), x.size(1), scaling)};
  launch(backend, kernels::AddRmsNorm{.x = dense(x),
                                      .update = dense(update),
                                      .gain = kernel_gain(norm),
                                      .sum = dense(normed.sum),
                                      .out = dense(normed.out),
                                      .quantised = destination_of(normed.quantised),
                                      .rows = x.size(0),
                                      .width = x.size(1)});
  return normed;
}

Tensor add_rms_norm_backward(const Backend& backend, const Tensor& grad_out, const Tensor& grad_sum, const Tensor& sum,
                             const Norm& norm, Gradient& weight) {
  if (!backend.fuses("add_rms_norm", kernel_takes(norm, sum, grad_out, grad_sum))) {
    const Tensor grad = reference::rms_norm_backward(grad_out, sum, norm, weight);
    if (grad_sum.defined()) grad.add_(grad_sum);
    return grad.to(sum.scalar_type());
  }
  const int64_t width = sum.size(1);
  const int64_t blocks =
      resident_blocks(backend, std::min<int64_t>(ceil_div(kernels::kMaxNormWidth, width), 8), sum.size(0));
  const Tensor shares = sum.new_empty({blocks, width}, at::kFloat);
  Tensor grad_x = sum.new_empty(sum.sizes());
  launch(backend, kernels::AddRmsNormBackward{.grad_out = dense(grad_out),
                                              .grad_sum = dense(grad_sum),
                                              .sum = dense(sum),
                                              .gain = kernel_gain(norm),
                                              .grad_x = dense(grad_x),
                                              .grad_gain = dense(shares),
                                              .blocks = blocks,
                                              .rows = sum.size(0),
                                              .width = width});
  add_shares(backend, shares, weight);
  return grad_x;
}

}  // namespace blockdraft::ops
