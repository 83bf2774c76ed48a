// Matrix products with weights stored [out, in].
#pragma once

#include "ops/gradient.h"
#include "ops/gemm/quantise.h"

namespace blockdraft::ops {

struct Linear {
  Tensor weight;  // [out, in]
  Tensor bias;    // [out], optional
  Tensor scales;  // if the weight is in FP8

  /// How an input of so many rows is quantised.
  Scaling input_scaling(int64_t rows) const;
};

/// A layer's input, [rows, in]. The kernel that made it may have quantised it too, which spares a pass.
struct Activation {
  Activation(Tensor wide, Operand quantised = {}) : wide(std::move(wide)), quantised(std::move(quantised)) {}

  Tensor wide;  // may be missing if `quantised` suits the layer
  Operand quantised;
};

/// `layer` with row-scaled FP8 weights, if that is the backend's precision and its shape allows.
Linear in_precision(const Backend& backend, const Linear& layer);

/// -> [rows, out]. Here and below, matrices may have any row stride.
Tensor linear(const Backend& backend, const Activation& x, const Linear& layer);

// The backward pass takes weights that are not quantised, and multiplies in the backend's precision.

/// grad_out [rows, out] -> the gradient of x, [rows, in].
Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer);

/// Contributes grad_out^T x, in the product itself.
void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight);

}  // namespace blockdraft::ops
