#include "ops/gemm/batched_gemm.h"

#include <ATen/ops/addmm.h>

#include "ops/gemm/cublas.h"

namespace blockdraft::ops {
namespace {

void batched_gemm_reference(const BatchedGemm& problem) {
  const Tensor& addend = problem.addend.defined() ? problem.addend : problem.out;
  for (int64_t index = 0; index < problem.out.size(0); ++index) {
    const auto in_fp32 = [&](const Tensor& batch) { return batch[index].to(at::kFloat); };
    Tensor out = in_fp32(problem.out);
    at::addmm_out(out, problem.beta == 0 ? out : in_fp32(addend), in_fp32(problem.left), in_fp32(problem.right).t(),
                  problem.beta, problem.alpha);
    if (!out.is_alias_of(problem.out)) problem.out[index].copy_(out);
  }
}

}  // namespace

void batched_gemm(const Backend& backend, const BatchedGemm& problem) {
  const auto& [left, right, out, addend, alpha, beta] = problem;
  TORCH_CHECK(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) && left.size(2) == right.size(2) &&
                  out.sizes() == at::IntArrayRef({left.size(0), left.size(1), right.size(1)}),
              "Cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", out.sizes());
  TORCH_CHECK(addend.defined() ? addend.sizes() == out.sizes() && addend.strides() == out.strides() : beta == 0,
              "The addend of a GEMM must be laid out as its result");
  if (!backend.fuses("linear") || backend.device().is_cpu()) return batched_gemm_reference(problem);
  if (!cublas_batched_gemm(backend, problem)) batched_gemm_reference(problem);
}

}  // namespace blockdraft::ops
