// Sends each GEMM to the implementation that suits its shape, its scaling and the GPU.
#include "ops/gemm/gemm.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "base/arithmetic.h"
#include "kernels/gemm/block_scaled_gemm.h"
#include "kernels/gemm/skinny_gemm.h"
#include "ops/architectures.h"
#include "ops/gemm/capabilities.h"
#include "ops/gemm/cublas.h"
#include "ops/gemm/row_scaled_gemm.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

/// FP8 codes mean nothing without their scales, and other values have none.
bool scaling_matches_dtype(const Operand& operand) {
  return (operand.scaling != Scaling::kNone) == (operand.values.scalar_type() == at::kFloat8_e4m3fn);
}

void finish(const Gemm& problem, const Tensor& result) {
  if (problem.bias.defined()) result.add_(problem.bias);
  problem.accumulate ? problem.out.add_(result) : problem.out.copy_(result);
}

void gemm_reference(const Gemm& problem) {
  if (problem.right.scaling != Scaling::kNone) {
    return finish(problem, at::mm(dequantise(problem.left), dequantise(problem.right).t()));
  }
  const Tensor& left = problem.left.values;
  const Tensor right = problem.right.values.t();
  Tensor out = problem.out;
  if (out.dtype() != left.dtype()) return finish(problem, at::mm(left, right));
  if (left.is_cpu() && left.scalar_type() == at::kFloat && is_skinny(left.size(0), left.size(1))) {
    return finish(problem, at::mm(right.t(), left.t()).t());  // MKL is far quicker with the few rows as columns
  }
  at::addmm_out(out, problem.bias.defined() ? problem.bias : out, left, right,
                /*beta=*/problem.bias.defined() || problem.accumulate ? 1 : 0);
}

void library_gemm(const Backend& backend, const Gemm& problem, const std::function<void()>& alternative = {}) {
  if (!cublas_gemm(backend, problem, alternative)) gemm_reference(problem);
}

bool skinny_kernel_takes(const Gemm& problem) {
  const Tensor& left = problem.left.values;
  return is_skinny(left.size(0), left.size(1)) && left.scalar_type() == at::kBFloat16 &&
         problem.out.dtype() == left.dtype() && in_dense_vectors(problem.right.values) && !problem.accumulate;
}

void skinny_gemm(const Backend& backend, const Gemm& problem) {
  const Tensor x =
      in_vectors(problem.left.values) ? problem.left.values : problem.left.values.clone(at::MemoryFormat::Contiguous);
  const Operand& right = problem.right;
  const bool quantised = right.scaling != Scaling::kNone;
  launch(backend, kernels::SkinnyGemm{.x = strided(x),
                                      .x_stride = x.stride(0),
                                      .weight = dense(quantised ? Tensor() : right.values),
                                      .codes = dense(quantised ? right.values : Tensor()),
                                      .scales = Pointer(right.scales),
                                      .scale_stride = right.scaling == Scaling::kBlocks ? right.scales.stride(0) : 0,
                                      .bias = dense(problem.bias),
                                      .out = strided(problem.out),
                                      .out_stride = problem.out.stride(0),
                                      .rows = static_cast<int>(x.size(0)),
                                      .columns = static_cast<int>(right.values.size(0)),
                                      .depth = static_cast<int>(x.size(1)),
                                      .weight_is_frozen = problem.right_is_frozen,
                                      .ample_shared_memory = backend.may_use_hopper() ||
                                                             has_ample_shared_memory(backend.info().capability),
                                      .multiprocessors = backend.info().multiprocessors});
}

/// cuBLASLt takes row scales only on Hopper. For later GPUs torch has kernels, which write only bf16.
void row_scaled_gemm_portable(const Backend& backend, const Gemm& problem) {
  if (!may_use_torch_row_scales(backend.info().capability)) return row_scaled_gemm(backend, problem);
  const bool direct = problem.out.scalar_type() == at::kBFloat16 && problem.out.is_contiguous() && !problem.accumulate;
  Tensor result = direct ? problem.out : problem.out.new_empty(problem.out.sizes(), at::kBFloat16);
  at::_scaled_mm_out(result, problem.left.values, problem.right.values.t(), problem.left.scales.unsqueeze(1),
                     problem.right.scales.unsqueeze(0), /*bias=*/{}, /*scale_result=*/{}, at::kBFloat16,
                     problem.fast_sums);
  if (!direct) finish(problem, result);
}

/// No library takes block scales on GPUs other than Hopper, so this uses our own kernel.
void block_scaled_gemm_portable(const Backend& backend, const Gemm& problem) {
  const Operand& x = problem.left;
  const Operand& weight = problem.right;
  TORCH_CHECK(!problem.accumulate && problem.out.stride(0) % 4 == 0 && problem.right.scaling == Scaling::kBlocks);
  require_fp8_kernels_for(backend.info(), built_architectures());
  launch(backend, kernels::BlockScaledGemm{.x = dense(x.values),
                                           .x_scales = strided(x.scales.t()),
                                           .x_scale_stride = x.scales.stride(1),
                                           .weight = dense(weight.values),
                                           .weight_scales = strided(weight.scales),
                                           .weight_scale_stride = weight.scales.stride(0),
                                           .out = strided(problem.out),
                                           .out_stride = problem.out.stride(0),
                                           .rows = static_cast<int>(x.values.size(0)),
                                           .columns = static_cast<int>(weight.values.size(0)),
                                           .depth = static_cast<int>(x.values.size(1))});
  if (problem.bias.defined()) problem.out.add_(problem.bias);
}

/// With block scales cuBLASLt needs a multiple of four rows, so other counts are padded.
void block_scaled_gemm_on_hopper(const Backend& backend, const Gemm& problem) {
  const int64_t rows = problem.out.size(0);
  const int64_t padded_rows = round_up(rows, 4);
  if (padded_rows == rows) return library_gemm(backend, problem);
  const Operand left = allocate_quantised(backend, padded_rows, problem.left.values.size(1), Scaling::kBlocks);
  left.values.narrow(0, 0, rows).copy_(problem.left.values);
  left.scales.narrow(0, 0, rows).copy_(problem.left.scales);
  const Tensor result = problem.out.new_empty({padded_rows, problem.out.size(1)});
  library_gemm(backend, {.left = left, .right = problem.right, .out = result});
  finish(problem, result.narrow(0, 0, rows));
}

/// The bias is added afterwards, because in FP8 the libraries take one only for some shapes.
void quantised_gemm(const Backend& backend, Gemm problem) {
  const Tensor bias = std::exchange(problem.bias, {});
  if (problem.left.scaling == Scaling::kBlocks) {
    block_scaled_gemm_on_hopper(backend, problem);
  } else {
    backend.may_use_hopper() ? library_gemm(backend, problem) : row_scaled_gemm_portable(backend, problem);
  }
  if (bias.defined()) problem.out.add_(bias);
}

}  // namespace

bool is_skinny(int64_t rows, int64_t depth) {
  return rows > 0 && rows <= kernels::kMaxSkinnyRows && depth > 0 && depth % kernels::kSkinnyDepthMultiple == 0;
}

void gemm(const Backend& backend, const Gemm& problem) {
  const Tensor& left = problem.left.values;
  const Tensor& right = problem.right.values;
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(1) &&
                  problem.out.sizes() == at::IntArrayRef({left.size(0), right.size(0)}),
              "Cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", problem.out.sizes());
  TORCH_CHECK(scaling_matches_dtype(problem.left) && scaling_matches_dtype(problem.right),
              "An operand of a GEMM must have a scaling if it is in FP8, and none otherwise");
  TORCH_CHECK(!problem.accumulate || !problem.bias.defined());
  if (!backend.fuses("linear") || left.numel() == 0) return gemm_reference(problem);
  if (skinny_kernel_takes(problem)) {
    const auto skinny = [&] { skinny_gemm(backend, problem); };
    // The tuner times a kernel by itself, and would miss what an early start gains.
    const bool starts_early = problem.right_is_frozen && backend.may_use_hopper();
    const bool has_rival = backend.device().is_cuda() && problem.right.scaling == Scaling::kNone && !starts_early;
    return has_rival ? library_gemm(backend, problem, skinny) : skinny();
  }
  if (problem.left.scaling == Scaling::kBlocks && !backend.may_use_hopper()) {
    return block_scaled_gemm_portable(backend, problem);
  }
  if (backend.device().is_cpu()) return gemm_reference(problem);  // the emulator has no cuBLASLt
  TORCH_CHECK(left.dtype() == right.dtype() && problem.left.scaling == problem.right.scaling);
  backend.note_path("linear", OpPath::kCublasLt);
  problem.left.scaling != Scaling::kNone ? quantised_gemm(backend, problem) : library_gemm(backend, problem);
}

}  // namespace blockdraft::ops
