#include "ops/gemm/linear.h"

#include "ops/gemm/gemm.h"

namespace blockdraft::ops {
namespace {

bool quantises(const Backend& backend, const Tensor& weight) {
  return backend.precision() == Precision::kFp8 && fits_fp8(weight.size(0), weight.size(1));
}

/// The backward products also sum over a weight's rows.
bool quantises_backward(const Backend& backend, const Tensor& weight) {
  return quantises(backend, weight) && quantises(backend, weight.t());
}

Operand transposed(const Backend& backend, const Tensor& matrix, bool in_fp8) {
  return in_fp8 ? quantise_transposed(backend, matrix) : Operand{matrix.t()};
}

Operand input_for(const Backend& backend, const Activation& x, const Linear& layer) {
  const Scaling scaling = layer.input_scaling((x.wide.defined() ? x.wide : x.quantised.values).size(0));
  if (scaling == Scaling::kNone) return {x.wide};
  return x.quantised.scaling() == scaling ? x.quantised : quantise(backend, x.wide, scaling);
}

}  // namespace

Scaling Linear::input_scaling(int64_t rows) const {
  return is_skinny(rows, weight.size(1)) ? Scaling::kNone : Operand{weight, scales}.scaling();
}

Linear in_precision(const Backend& backend, const Linear& layer) {
  if (layer.scales.defined() || !quantises(backend, layer.weight)) return layer;
  const Operand weight = quantise(backend, layer.weight);
  return {.weight = weight.values, .bias = layer.bias, .scales = weight.scales};
}

Tensor linear(const Backend& backend, const Activation& x, const Linear& layer) {
  const Operand left = input_for(backend, x, layer);
  Tensor out = left.values.new_empty({left.values.size(0), layer.weight.size(0)},
                                     layer.scales.defined() ? backend.dtype() : layer.weight.scalar_type());
  multiply(backend,
           {.left = left, .right = {layer.weight, layer.scales}, .out = out, .bias = layer.bias, .fast_sums = true});
  return out;
}

Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer) {
  const bool in_fp8 = quantises_backward(backend, layer.weight);
  Tensor grad = grad_out.new_empty({grad_out.size(0), layer.weight.size(1)});
  multiply(backend, {.left = in_fp8 ? quantise(backend, grad_out) : Operand{grad_out},
                     .right = transposed(backend, layer.weight, in_fp8),
                     .out = grad,
                     .fast_sums = true});
  return grad;
}

void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight) {
  const bool in_fp8 = quantises(backend, weight.sum);
  multiply(backend, {.left = transposed(backend, grad_out, in_fp8),
                     .right = transposed(backend, x, in_fp8),
                     .out = weight.sum,
                     .accumulate = weight.begin_contribution(),
                     .fast_sums = true});
}

}  // namespace blockdraft::ops
