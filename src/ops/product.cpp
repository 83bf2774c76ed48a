#include "ops/product.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "base/arithmetic.h"
#include "ops/cublas.h"

namespace blockdraft::ops {
namespace {

void finish(const Product& product, const Tensor& result) {
  if (product.bias.defined()) result.add_(product.bias);
  product.accumulate ? product.out.add_(result) : product.out.copy_(result);
}

void multiply_twin(const Product& product) {
  if (product.left.scaling() != Scaling::kNone) {
    return finish(product, at::mm(widen(product.left), widen(product.right).t()));
  }
  const Tensor& left = product.left.values;
  const Tensor right = product.right.values.t();
  Tensor out = product.out;
  if (out.dtype() != left.dtype()) return finish(product, at::mm(left, right));
  at::addmm_out(out, product.bias.defined() ? product.bias : out, left, right,
                /*beta=*/product.bias.defined() || product.accumulate ? 1 : 0);
}

/// cuBLASLt has row scales only for Hopper. Torch brings kernels for the other cards, which write bf16.
void multiply_rows_portably(const Product& product) {
  const bool direct = product.out.scalar_type() == at::kBFloat16 && product.out.is_contiguous() && !product.accumulate;
  Tensor result = direct ? product.out : product.out.new_empty(product.out.sizes(), at::kBFloat16);
  at::_scaled_mm_out(result, product.left.values, product.right.values.t(), product.left.scales.unsqueeze(1),
                     product.right.scales.unsqueeze(0),
                     product.bias.defined() ? std::optional(product.bias) : std::nullopt,
                     /*scale_result=*/{}, at::kBFloat16, product.fast_sums);
  if (!direct) finish({.out = product.out, .accumulate = product.accumulate}, result);
}

/// cuBLASLt takes block scales for rows in fours, and without a bias.
void multiply_blocks(const Backend& backend, const Product& product) {
  const int64_t rows = product.out.size(0);
  const int64_t padded_rows = round_up(rows, 4);
  if (padded_rows == rows && !product.bias.defined()) return multiply_on_cublas(backend, product);
  const Factor left = allocate_quantised(backend, padded_rows, product.left.values.size(1), Scaling::kBlocks);
  left.values.narrow(0, 0, rows).copy_(product.left.values);
  left.scales.narrow(0, 0, rows).copy_(product.left.scales);
  const Tensor result = product.out.new_empty({padded_rows, product.out.size(1)});
  multiply_on_cublas(backend, {.left = left, .right = product.right, .out = result});
  finish(product, result.narrow(0, 0, rows));
}

}  // namespace

void multiply(const Backend& backend, const Product& product) {
  const Tensor& left = product.left.values;
  const Tensor& right = product.right.values;
  const Scaling scaling = product.left.scaling();
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(1) && left.dtype() == right.dtype() &&
                  product.out.sizes() == at::IntArrayRef({left.size(0), right.size(0)}),
              "Cannot multiply ", left.dtype(), left.sizes(), " by ", right.dtype(), right.sizes(), " into ",
              product.out.sizes());
  TORCH_CHECK(scaling == product.right.scaling() && !(product.accumulate && product.bias.defined()));
  if (!backend.fuses("linear") || backend.device().is_cpu() || left.numel() == 0) return multiply_twin(product);
  backend.note_path("linear", "cuBLASLt");
  if (scaling == Scaling::kBlocks) return multiply_blocks(backend, product);
  if (scaling == Scaling::kRows && !backend.may_use_hopper()) return multiply_rows_portably(product);
  multiply_on_cublas(backend, product);
}

}  // namespace blockdraft::ops
