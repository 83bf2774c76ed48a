#include "ops/gemm/linear.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "ops/gemm/gemm.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kLeastAddedRows = 1024;

Scaling scaling_of(WeightFormat::Encoding encoding) {
  if (encoding == WeightFormat::kDense) return Scaling::kNone;
  return encoding == WeightFormat::kFp8Rows ? Scaling::kRows : Scaling::kBlocks;
}

WeightFormat::Encoding encoding_of(Scaling scaling) {
  if (scaling == Scaling::kNone) return WeightFormat::kDense;
  return scaling == Scaling::kRows ? WeightFormat::kFp8Rows : WeightFormat::kFp8Blocks;
}

bool quantises(const Backend& backend, const WeightFormat& format) {
  return backend.precision() == Precision::kFp8 && fits_fp8(format.rows, format.columns);
}

/// The input's gradient multiplies by the transposed weight, so that shape must fit FP8 too.
bool quantises_backward(const Backend& backend, const WeightFormat& format) {
  return quantises(backend, format) && fits_fp8(format.columns, format.rows);
}

Operand transposed(const Backend& backend, const Tensor& matrix, bool in_fp8) {
  return in_fp8 ? quantise_transposed(backend, matrix) : Operand{matrix.t()};
}

Operand scaled_as(const Backend& backend, const Activation& x, Scaling scaling) {
  if (scaling == Scaling::kNone) return {x.values};
  return x.quantised.scaling == scaling ? x.quantised : quantise(backend, x.values, scaling);
}

/// Both operands are transposed.
void add_weight_gradient(const Backend& backend, const std::pair<Operand, Operand>& grad_out_and_x, Gradient& weight) {
  const auto& [grad_out, x] = grad_out_and_x;
  gemm(backend,
       {.left = grad_out, .right = x, .out = weight.sum, .accumulate = weight.begin_contribution(), .fast_sums = true});
}

Tensor input_gradient(const Backend& backend, const Operand& grad_out, const Operand& transposed_weight,
                      at::ScalarType dtype) {
  Tensor grad = grad_out.values.new_empty({grad_out.values.size(0), transposed_weight.values.size(0)}, dtype);
  gemm(backend, {.left = grad_out, .right = transposed_weight, .out = grad, .fast_sums = true});
  return grad;
}

}  // namespace

WeightFormat dense_format(const Tensor& weight) {
  if (!weight.defined()) return {};
  if (weight.dim() == 0) return {.rows = 1, .columns = 1};
  return {.rows = weight.size(0), .columns = c10::multiply_integers(weight.sizes().slice(1))};
}

Linear Linear::from(Operand weight, Tensor bias) {
  WeightFormat format = dense_format(weight.values);  // FP8 has one code for each value
  format.encoding = encoding_of(weight.scaling);
  return {std::move(weight.values), std::move(bias), format, std::move(weight.scales)};
}

Operand Linear::operand() const {
  TORCH_CHECK(format.encoding != WeightFormat::kFourBits, "No GEMM takes four bits");
  return {weight, scales, scaling_of(format.encoding)};
}

Scaling Linear::input_scaling(int64_t rows) const {
  return is_skinny(rows, format.columns) ? Scaling::kNone : scaling_of(format.encoding);
}

Activation allocate_activation(const Backend& backend, int64_t rows, int64_t width, Scaling scaling) {
  if (scaling == Scaling::kNone) return at::empty({rows, width}, backend.tensor_options());
  TORCH_CHECK(width <= kernels::kMaxQuantisedWidth);
  return {Tensor(), allocate_quantised(backend, rows, width, scaling)};
}

void overwrite_first_rows(const Backend& backend, const Activation& x, const Tensor& rows) {
  const auto overwrite = [](const Tensor& all, const Tensor& first) { all.narrow(0, 0, first.size(0)).copy_(first); };
  if (x.values.defined()) overwrite(x.values, rows);
  if (x.quantised.scaling == Scaling::kNone) return;
  const Operand quantised = quantise(backend, rows, x.quantised.scaling);
  overwrite(x.quantised.values, quantised.values);
  overwrite(x.quantised.scales, quantised.scales);
}

Linear in_precision(const Backend& backend, const Linear& layer) {
  if (layer.format.quantised() || !quantises(backend, layer.format)) return layer;
  return Linear::from(quantise(backend, layer.weight), layer.bias);
}

Tensor linear(const Backend& backend, const Activation& x, const Linear& layer) {
  const Operand left = scaled_as(backend, x, layer.input_scaling(x.rows()));
  Tensor out = left.values.new_empty({left.values.size(0), layer.format.rows},
                                     layer.format.quantised() ? backend.dtype() : layer.weight.scalar_type());
  gemm(backend, {.left = left,
                 .right = layer.operand(),
                 .out = out,
                 .bias = layer.bias,
                 .fast_sums = true,
                 .right_is_frozen = layer.frozen});
  return out;
}

void add_linear(const Backend& backend, const Activation& x, const Linear& layer, const Tensor& sum) {
  gemm(backend, {.left = scaled_as(backend, x, layer.input_scaling(x.rows())),
                 .right = layer.operand(),
                 .out = sum,
                 .bias = layer.bias,
                 .accumulate = true,
                 .fast_sums = true});
}

// Off Hopper, a GEMM in FP8 would add in a pass of its own. With few rows the norm has little traffic to save.
bool adding_in_gemm_pays(const Backend& backend, int64_t rows, const Linear& layer) {
  return backend.may_use_hopper() && rows >= kLeastAddedRows && !layer.bias.defined();
}

Tensor linear_backward(const Backend& backend, const Tensor& grad_out, const Linear& layer) {
  const bool in_fp8 = quantises_backward(backend, layer.format);
  return input_gradient(backend, in_fp8 ? quantise(backend, grad_out) : Operand{grad_out},
                        transposed(backend, layer.weight, in_fp8), grad_out.scalar_type());
}

void linear_weight_gradient(const Backend& backend, const Tensor& grad_out, const Tensor& x, Gradient& weight) {
  const bool in_fp8 = quantises(backend, dense_format(weight.sum));
  add_weight_gradient(backend, {transposed(backend, grad_out, in_fp8), transposed(backend, x, in_fp8)}, weight);
}

Scaling training_scaling(const Backend& backend, const Tensor& weight, int64_t rows) {
  const bool in_fp8 = quantises_backward(backend, dense_format(weight)) && !is_skinny(rows, weight.size(1));
  return in_fp8 ? Scaling::kRows : Scaling::kNone;
}

Tensor linear_and_save(const Backend& backend, const Activation& x, const Tensor& weight, SavedLinear& saved) {
  const Linear layer = in_precision(backend, {weight});
  const Scaling scaling = training_scaling(backend, weight, x.rows());
  saved = scaling == Scaling::kNone ? SavedLinear{x.values}
                                    : SavedLinear{{Tensor(), scaled_as(backend, x, scaling)}, layer.scales};
  return linear(backend, saved.input, layer);
}

Tensor saved_linear_backward(const Backend& backend, const Activation& grad_out, const Tensor& weight,
                             const SavedLinear& saved, Gradient& gradient) {
  if (saved.input.values.defined()) {
    linear_weight_gradient(backend, grad_out.values, saved.input.values, gradient);
    return linear_backward(backend, grad_out.values, {weight});
  }
  const Operand quantised = scaled_as(backend, grad_out, Scaling::kRows);
  add_weight_gradient(backend, transpose_both(backend, quantised, saved.input.quantised), gradient);
  return input_gradient(backend, quantised, quantise_transposed(backend, weight, saved.weight_scales), backend.dtype());
}

}  // namespace blockdraft::ops
