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

Operand quantise_transposed(const Backend& backend, const Tensor& x) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) > 0);
  const int64_t padded_rows = round_up(x.size(0), kFp8Alignment);
  if (!backend.fuses("quantise", in_vectors(x))) {
    return quantise_reference(backend, at::constant_pad_nd(x.t(), {0, padded_rows - x.size(0)}), Scaling::kRows);
  }
  Operand out = allocate_quantised(backend, x.size(1), padded_rows, Scaling::kRows);
  const Tensor peaks = at::zeros({x.size(1)}, out.scales.options());
  launch(backend, kernels::QuantiseColumns{.x = strided(x),
                                           .row_stride = x.stride(0),
                                           .peaks = dense(peaks),
                                           .values = dense(out.values),
                                           .scales = dense(out.scales),
                                           .rows = x.size(0),
                                           .padded_rows = padded_rows,
                                           .width = x.size(1)});
  return out;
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
