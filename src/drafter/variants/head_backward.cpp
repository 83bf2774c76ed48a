#include "drafter/variants/head_backward.h"

#include <ATen/ops/_index_put_impl.h>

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

// Atomic additions would leave the order open. index_add_ uses none on the CPU, and index_put_ none on a GPU.
void lookup_backward(const Tensor& grad_rows, const Tensor& ids, ops::Gradient& gradient) {
  if (!gradient.begin_contribution()) gradient.sum.zero_();
  if (ids.is_cpu()) {
    gradient.sum.index_add_(0, ids, grad_rows);
  } else {
    at::_index_put_impl_(gradient.sum, c10::List<std::optional<Tensor>>{ids}, grad_rows, /*accumulate=*/true,
                         /*unsafe=*/true);
  }
}

}  // namespace blockdraft
