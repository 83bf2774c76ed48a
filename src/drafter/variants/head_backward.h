// The backward pass of a linear layer in a variant's head.
#pragma once

#include "ops/backend.h"
#include "ops/gradient.h"

namespace blockdraft {

/// The backward pass of out = input matrix^T. Contributes the matrix's gradient with each row weighted by row_weights
/// [rows, 1], and returns the input's gradient, unweighted.
at::Tensor weighted_linear_backward(const ops::Backend& backend, const at::Tensor& grad_out, const at::Tensor& input,
                                    const at::Tensor& row_weights, const at::Tensor& matrix, ops::Gradient& gradient);

}  // namespace blockdraft
