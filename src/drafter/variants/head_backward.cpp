#include "drafter/variants/head_backward.h"

#include "ops/gemm/gemm.h"

namespace blockdraft {

using at::Tensor;

Tensor weighted_linear_backward(const ops::Backend& backend, const Tensor& grad_out, const Tensor& input,
                                const Tensor& row_weights, const Tensor& matrix, ops::Gradient& gradient) {
  ops::gemm(backend, {.left = {grad_out.t()},
                      .right = {input.mul(row_weights).to(input.dtype()).t()},
                      .out = gradient.sum,
                      .accumulate = gradient.begin_contribution()});
  Tensor grad = input.new_empty(input.sizes());
  ops::gemm(backend, {.left = {grad_out}, .right = {matrix.t()}, .out = grad});
  return grad;
}

}  // namespace blockdraft
