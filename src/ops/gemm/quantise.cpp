#include "ops/gemm/quantise.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "base/arithmetic.h"
#include "ops/gemm/capabilities.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

using kernels::kScaleBlock;

constexpr int64_t kFp8Alignment = 16;
constexpr int64_t kScaleAlignment = 4;

Operand quantise_reference(const Backend& backend, const Tensor& x, Scaling scaling) {
  Operand out = allocate_quantised(backend, x.size(0), x.size(1), scaling);
  const Tensor groups = x.to(at::kFloat).unflatten(1, {-1, scaling == Scaling::kRows ? x.size(1) : kScaleBlock});
  const Tensor scales =
      groups.abs().amax(2, /*keepdim=*/true).clamp_min_(kernels::kSmallestPeak).div_(kernels::kFp8Max);
  out.values.copy_(groups.mul(scales.reciprocal()).flatten(1));
  out.scales.copy_(scales.view_as(out.scales));
  return out;
}

Operand allocate_transposed(const Backend& backend, const Tensor& x) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) > 0);
  return allocate_quantised(backend, x.size(1), round_up(x.size(0), kFp8Alignment), Scaling::kRows);
}

Tensor padded_transpose(const Tensor& x) {
  return at::constant_pad_nd(x.t(), {0, round_up(x.size(0), kFp8Alignment) - x.size(0)});
}

/// The transpose of x times its rows' `factors`, as codes that all have one scale.
Operand transpose_reference(const Backend& backend, const Tensor& x, const Tensor& factors, const Tensor& scale) {
  Operand out = allocate_transposed(backend, x);
  out.values.copy_(padded_transpose(x.to(at::kFloat).mul(factors.view({-1, 1}))));
  out.scales.copy_(scale);
  return out;
}

std::pair<Operand, Operand> transpose_both_reference(const Backend& backend, const Operand& left,
                                                     const Operand& right) {
  const Tensor means = left.scales.sqrt().mul_(right.scales.sqrt());
  const Tensor largest = means.max();
  const Tensor shares = means.div(largest).clamp_min_(kernels::kSmallestPeak);
  const Tensor powers = shares.log2().ceil_().exp2_();
  return {transpose_reference(backend, left.values, shares.div(powers).mul_(shares), largest),
          transpose_reference(backend, right.values, powers, largest)};
}

}  // namespace

bool fits_fp8(int64_t rows, int64_t width, Scaling scaling) {
  return rows % kFp8Alignment == 0 && width % (scaling == Scaling::kBlocks ? kScaleBlock : kFp8Alignment) == 0 &&
         width <= kernels::kMaxQuantisedWidth;
}

bool multiplies_blocks(const Backend& backend) {
  return keeps_fp8_blocks(backend.info().capability) && backend.dtype() == at::kBFloat16;
}

Operand quantise(const Backend& backend, const Tensor& x, Scaling scaling) {
  TORCH_CHECK(x.dim() == 2 && scaling != Scaling::kNone);
  if (!backend.fuses("quantise", in_vectors(x) && x.size(1) <= kernels::kMaxQuantisedWidth)) {
    return quantise_reference(backend, x, scaling);
  }
  Operand out = allocate_quantised(backend, x.size(0), x.size(1), scaling);
  launch(backend, kernels::Quantise{.x = strided(x),
                                    .row_stride = x.stride(0),
                                    .out = destination_of(out),
                                    .rows = x.size(0),
                                    .width = x.size(1)});
  return out;
}

Operand quantise_transposed(const Backend& backend, const Tensor& x, const Tensor& row_scales) {
  const Tensor scale = row_scales.defined() ? row_scales.max() : Tensor();
  if (!backend.fuses("quantise", in_vectors(x))) {
    return scale.defined() ? transpose_reference(backend, x, scale.reciprocal(), scale)
                           : quantise_reference(backend, padded_transpose(x), Scaling::kRows);
  }
  Operand out = allocate_transposed(backend, x);
  const Tensor peaks = scale.defined() ? Tensor() : at::zeros({x.size(1)}, out.scales.options());
  launch(backend, kernels::QuantiseColumns{.x = strided(x),
                                           .row_stride = x.stride(0),
                                           .common_scale = dense(scale),
                                           .peaks = dense(peaks),
                                           .values = dense(out.values),
                                           .scales = dense(out.scales),
                                           .rows = x.size(0),
                                           .padded_rows = out.values.size(1),
                                           .width = x.size(1)});
  return out;
}

std::pair<Operand, Operand> transpose_both(const Backend& backend, const Operand& left, const Operand& right) {
  const int64_t rows = left.values.size(0);
  TORCH_CHECK(left.scaling == Scaling::kRows && right.scaling == Scaling::kRows && right.values.size(0) == rows);
  if (!backend.fuses("quantise", fits_fp8(left.values.size(1), right.values.size(1)))) {
    return transpose_both_reference(backend, left, right);
  }
  const Tensor factors = left.scales.new_empty({2, rows});
  const Tensor scale = left.scales.new_empty({});
  launch(backend, kernels::BalanceScales{.left_scales = dense(left.scales),
                                         .right_scales = dense(right.scales),
                                         .left_factors = dense(factors[0]),
                                         .right_factors = dense(factors[1]),
                                         .common_scale = dense(scale),
                                         .rows = rows});
  const auto transposed = [&](const Tensor& codes, const Tensor& own_factors) {
    Operand out = allocate_transposed(backend, codes);
    launch(backend, kernels::TransposeCodes{.codes = dense(codes),
                                            .factors = dense(own_factors),
                                            .common_scale = dense(scale),
                                            .values = dense(out.values),
                                            .scales = dense(out.scales),
                                            .rows = rows,
                                            .padded_rows = out.values.size(1),
                                            .width = codes.size(1)});
    return out;
  };
  return {transposed(left.values, factors[0]), transposed(right.values, factors[1])};
}

Tensor dequantise(const Operand& operand) {
  Tensor values = operand.values.to(at::kFloat);
  if (operand.scaling == Scaling::kNone) return values;
  if (operand.scaling == Scaling::kRows) return values.mul_(operand.scales.unsqueeze(1));
  Tensor scales = operand.scales;
  for (const int64_t dim : {0, 1}) {
    if (scales.size(dim) == values.size(dim)) continue;
    scales = scales.repeat_interleave(kScaleBlock, dim).narrow(dim, 0, values.size(dim));
  }
  return values.mul_(scales);
}

Tensor arrange_block_scales(const Tensor& scales) {
  const Tensor padded =
      at::zeros({scales.size(0), round_up(scales.size(1), kScaleAlignment)}, scales.options().dtype(at::kFloat));
  return padded.narrow(1, 0, scales.size(1)).copy_(scales);
}

Operand allocate_quantised(const Backend& backend, int64_t rows, int64_t width, Scaling scaling) {
  if (scaling == Scaling::kNone) return {};
  TORCH_CHECK(scaling == Scaling::kRows || width % kScaleBlock == 0, "Blocks do not divide a width of ", width);
  const auto floats = at::device(backend.device()).dtype(at::kFloat);
  return {at::empty({rows, width}, floats.dtype(at::kFloat8_e4m3fn)),
          scaling == Scaling::kRows ? at::empty({rows}, floats) : at::empty({width / kScaleBlock, rows}, floats).t(),
          scaling};
}

kernels::QuantisedRows destination_of(const Operand& operand) {
  return {.values = dense(operand.values),
          .scales = Pointer(operand.scales),
          .block_stride = operand.scaling == Scaling::kBlocks ? operand.scales.size(0) : 0};
}

}  // namespace blockdraft::ops
