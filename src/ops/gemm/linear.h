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
  bool frozen = false;  // nothing writes the weight while the layer is in use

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

  int64_t rows() const { return (values.defined() ? values : quantised.values).size(0); }
};

/// For an op that writes only the form that a layer with this input scaling will read.
Activation allocate_activation(const Backend& backend, int64_t rows, int64_t width, Scaling scaling);

/// Replaces the first rows of x, in each form that it has.
void overwrite_first_rows(const Backend& backend, const Activation& x, const Tensor& rows);

/// `layer` with its weight quantised to row-scaled FP8, if that is the backend's precision and the shape allows.
Linear in_precision(const Backend& backend, const Linear& layer);

/// -> [rows, out]. Here and below, matrices may have any row stride.
Tensor linear(const Backend& backend, const Activation& x, const Linear& layer);

/// sum += linear(x, layer), for a layer with no bias. The GEMM itself adds.
void add_linear(const Backend& backend, const Activation& x, const Linear& layer, const Tensor& sum);

/// Whether `add_linear` takes the layer, and is faster than leaving the addition to the norm that reads the sum.
bool adding_in_gemm_pays(const Backend& backend, int64_t rows, const Linear& layer);

// The backward pass takes weights that are not quantised, and multiplies in the backend's precision.

/// grad_out [rows, out] -> the gradient of x, [rows, in].
Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer);

/// Adds grad_out^T x to the weight's gradient. The GEMM itself accumulates, so there is no temporary.
void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight);

// The functions below do the same as a pair of passes. In FP8 they quantise each activation and gradient once, by rows,
// and the backward pass reuses the codes. So a channel that is thousands of times smaller than the rest of its row gets
// no gradient.

/// What a layer's forward pass keeps for its backward pass.
struct SavedLinear {
  Activation input = Tensor();  // in one of its forms
  Tensor weight_scales;         // in FP8
};

/// How `linear_and_save` takes an input of so many rows, and its backward pass the gradient of its output.
Scaling training_scaling(const Backend& backend, const Tensor& weight, int64_t rows);

Tensor linear_and_save(const Backend& backend, const Activation& x, const Tensor& weight, SavedLinear& saved);

/// Adds to the weight's `gradient`, and returns that of x.
Tensor saved_linear_backward(const Backend& backend, const Activation& grad_out, const Tensor& weight,
                             const SavedLinear& saved, Gradient& gradient);

}  // namespace blockdraft::ops
