// Steps of the backward pass that the variants' heads share.
#pragma once

#include "ops/backend.h"
#include "ops/gradient.h"

namespace blockdraft {

/// The backward pass of out = input matrix^T. Contributes the matrix's gradient with each row weighted by row_weights
/// [rows, 1], and returns the input's gradient, unweighted.
at::Tensor weighted_linear_backward(const ops::Backend& backend, const at::Tensor& grad_out, const at::Tensor& input,
                                    const at::Tensor& row_weights, const at::Tensor& matrix, ops::Gradient& gradient);

/// Contributes grad_rows [n, width] fp32 to the rows ids [n] int64 of a table's gradient, summed in a fixed order.
void lookup_backward(const at::Tensor& grad_rows, const at::Tensor& ids, ops::Gradient& gradient);

}  // namespace blockdraft
