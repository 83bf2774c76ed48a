// Linear layers, y = x W^T + bias, forward and backward, in any weight format.
#pragma once

#include "ops/gemm/quantise.h"
#include "ops/gemm/weight_format.h"
#include "ops/gradient.h"

namespace blockdraft::ops {

/// The format of an unquantised weight. Dimensions after the first count as columns; an undefined tensor is 0 x 0.
WeightFormat dense_format(const Tensor& weight);

/// `format` is set when the layer is made. To give a layer a weight of another shape or encoding, make a new one.
struct Linear {
  Tensor weight;  // [out, in], encoded as `format` says
  Tensor bias;    // [out], optional
  WeightFormat format = dense_format(weight);
  Tensor scales;  // of a quantised weight
  // In four bits, a value is (code - zero) * scale * row scale; see four_bits.h.
  Tensor zeros;
  Tensor row_scales;

  /// The layer with this weight, which may be quantised.
  static Linear from(Operand weight, Tensor bias = {});

  /// The weight as a GEMM takes it.
  Operand operand() const;
  /// How an input of so many rows must be quantised for this layer.
  Scaling input_scaling(int64_t rows) const;
};

/// A layer's input, [rows, in]. The kernel that made it may have quantised it too, which spares a pass.
struct Activation {
  Activation(Tensor values, Operand quantised = {}) : values(std::move(values)), quantised(std::move(quantised)) {}

  Tensor values;  // unquantised; may be undefined if `quantised` suits the layer
  Operand quantised;
};

/// For an op that writes only the form that a layer with this input scaling will read.
Activation allocate_activation(const Backend& backend, int64_t rows, int64_t width, Scaling scaling);

/// `layer` with its weight quantised to row-scaled FP8, if that is the backend's precision and the shape allows.
Linear in_precision(const Backend& backend, const Linear& layer);

/// -> [rows, out]. Here and below, matrices may have any row stride.
Tensor linear(const Backend& backend, const Activation& x, const Linear& layer);

// The backward pass takes weights that are not quantised, and multiplies in the backend's precision.

/// grad_out [rows, out] -> the gradient of x, [rows, in].
Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer);

/// Adds grad_out^T x to the weight's gradient. The GEMM itself accumulates, so there is no temporary.
void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight);

}  // namespace blockdraft::ops
