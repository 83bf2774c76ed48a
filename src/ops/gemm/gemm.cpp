#include "ops/gemm/gemm.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "base/arithmetic.h"
#include "kernels/gemm/block_scaled_gemm.h"
#include "kernels/gemm/skinny_gemm.h"
#include "ops/gemm/cublas.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

void finish(const Gemm& product, const Tensor& result) {
  if (product.bias.defined()) result.add_(product.bias);
  product.accumulate ? product.out.add_(result) : product.out.copy_(result);
}

void multiply_twin(const Gemm& product) {
  if (product.right.scaling() != Scaling::kNone) {
    return finish(product, at::mm(widen(product.left), widen(product.right).t()));
  }
  const Tensor& left = product.left.values;
  const Tensor right = product.right.values.t();
  Tensor out = product.out;
  if (out.dtype() != left.dtype()) return finish(product, at::mm(left, right));
  if (left.is_cpu() && left.scalar_type() == at::kFloat && is_skinny(left.size(0), left.size(1))) {
    return finish(product, at::mm(right.t(), left.t()).t());  // MKL is far quicker with the few rows as columns
  }
  at::addmm_out(out, product.bias.defined() ? product.bias : out, left, right,
                /*beta=*/product.bias.defined() || product.accumulate ? 1 : 0);
}

bool thin_kernel_takes(const Gemm& product) {
  const Tensor& left = product.left.values;
  return is_skinny(left.size(0), left.size(1)) && left.scalar_type() == at::kBFloat16 &&
         product.out.dtype() == left.dtype() && in_dense_vectors(product.right.values) && !product.accumulate;
}

void multiply_thin(const Backend& backend, const Gemm& product) {
  const Tensor x =
      in_vectors(product.left.values) ? product.left.values : product.left.values.clone(at::MemoryFormat::Contiguous);
  const Operand& right = product.right;
  const bool quantised = right.scales.defined();
  launch(backend, kernels::SkinnyGemm{.x = strided(x),
                                       .x_stride = x.stride(0),
                                       .weight = dense(quantised ? Tensor() : right.values),
                                       .codes = dense(quantised ? right.values : Tensor()),
                                       .scales = Pointer(right.scales),
                                       .scale_stride = right.scaling() == Scaling::kBlocks ? right.scales.stride(0) : 0,
                                       .bias = dense(product.bias),
                                       .out = strided(product.out),
                                       .out_stride = product.out.stride(0),
                                       .rows = x.size(0),
                                       .columns = right.values.size(0),
                                       .depth = x.size(1)});
}

/// cuBLASLt has row scales only for Hopper. Torch brings kernels for the other cards, which write bf16.
void multiply_rows_portably(const Gemm& product) {
  const bool direct = product.out.scalar_type() == at::kBFloat16 && product.out.is_contiguous() && !product.accumulate;
  Tensor result = direct ? product.out : product.out.new_empty(product.out.sizes(), at::kBFloat16);
  at::_scaled_mm_out(result, product.left.values, product.right.values.t(), product.left.scales.unsqueeze(1),
                     product.right.scales.unsqueeze(0), /*bias=*/{}, /*scale_result=*/{}, at::kBFloat16,
                     product.fast_sums);
  if (!direct) finish(product, result);
}

/// No library has block scales for the other cards.
void multiply_blocks_portably(const Backend& backend, const Gemm& product) {
  const auto& [x, x_scales] = product.left;
  const auto& [weight, weight_scales] = product.right;
  TORCH_CHECK(!product.accumulate && product.out.stride(0) % 4 == 0 && product.right.scaling() == Scaling::kBlocks);
  launch(backend, kernels::BlockScaledGemm{.x = dense(x),
                                        .x_scales = strided(x_scales.t()),
                                        .x_scale_stride = x_scales.stride(1),
                                        .weight = dense(weight),
                                        .weight_scales = strided(weight_scales),
                                        .weight_scale_stride = weight_scales.stride(0),
                                        .out = strided(product.out),
                                        .out_stride = product.out.stride(0),
                                        .rows = static_cast<int>(x.size(0)),
                                        .columns = static_cast<int>(weight.size(0)),
                                        .depth = static_cast<int>(x.size(1))});
  if (product.bias.defined()) product.out.add_(product.bias);
}

/// cuBLASLt takes block scales for rows in fours.
void multiply_blocks(const Backend& backend, const Gemm& product) {
  const int64_t rows = product.out.size(0);
  const int64_t padded_rows = round_up(rows, 4);
  if (padded_rows == rows) return cublas_gemm(backend, product);
  const Operand left = allocate_quantised(backend, padded_rows, product.left.values.size(1), Scaling::kBlocks);
  left.values.narrow(0, 0, rows).copy_(product.left.values);
  left.scales.narrow(0, 0, rows).copy_(product.left.scales);
  const Tensor result = product.out.new_empty({padded_rows, product.out.size(1)});
  cublas_gemm(backend, {.left = left, .right = product.right, .out = result});
  finish(product, result.narrow(0, 0, rows));
}

/// The libraries take a bias in FP8 only for some shapes.
void multiply_quantised(const Backend& backend, Gemm product) {
  const Tensor bias = std::exchange(product.bias, {});
  if (product.left.scaling() == Scaling::kBlocks) {
    multiply_blocks(backend, product);
  } else {
    backend.may_use_hopper() ? cublas_gemm(backend, product) : multiply_rows_portably(product);
  }
  if (bias.defined()) product.out.add_(bias);
}

}  // namespace

bool is_skinny(int64_t rows, int64_t depth) {
  return rows > 0 && rows <= kernels::kMaxSkinnyRows && depth > 0 && depth % kernels::kSkinnyDepthMultiple == 0;
}

void multiply(const Backend& backend, const Gemm& product) {
  const Tensor& left = product.left.values;
  const Tensor& right = product.right.values;
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(1) &&
                  product.out.sizes() == at::IntArrayRef({left.size(0), right.size(0)}),
              "Cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", product.out.sizes());
  TORCH_CHECK(!product.accumulate || !product.bias.defined());
  if (!backend.fuses("linear") || left.numel() == 0) return multiply_twin(product);
  if (thin_kernel_takes(product)) {
    const auto thin = [&] { multiply_thin(backend, product); };
    return backend.device().is_cpu() || product.right.scales.defined() ? thin()
                                                                       : cublas_gemm(backend, product, thin);
  }
  if (product.left.scaling() == Scaling::kBlocks && !backend.may_use_hopper()) {
    return multiply_blocks_portably(backend, product);
  }
  if (backend.device().is_cpu()) return multiply_twin(product);  // emulated kernels have no library beside them
  TORCH_CHECK(left.dtype() == right.dtype() && product.left.scaling() == product.right.scaling());
  backend.note_path("linear", "cuBLASLt");
  product.left.scales.defined() ? multiply_quantised(backend, product) : cublas_gemm(backend, product);
}

}  // namespace blockdraft::ops
