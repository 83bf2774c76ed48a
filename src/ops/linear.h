// Matrix products with weights stored [out, in].
#pragma once

#include "ops/backend.h"
#include "ops/gradient.h"

namespace blockdraft::ops {

struct Linear {
  Tensor weight;  // [out, in]
  Tensor bias;    // [out], optional
};

/// x [rows, in] -> [rows, out]. Here and below, matrices may have any row stride.
Tensor linear(const Backend& backend, const Tensor& x, const Linear& layer);

/// grad_out [rows, out] -> the gradient of x, [rows, in].
Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer);

/// Contributes grad_out^T x, in the product itself.
void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight);

}  // namespace blockdraft::ops
