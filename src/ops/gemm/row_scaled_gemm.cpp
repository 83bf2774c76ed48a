#include "ops/gemm/row_scaled_gemm.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mul.h>

#include "base/arithmetic.h"
#include "kernels/gemm/block_scaled_gemm.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

/// Contiguous, and filled up with zeros to `depth` columns.
Tensor padded_codes(const Tensor& codes, int64_t depth) {
  if (codes.size(1) == depth) return codes.contiguous();
  return at::constant_pad_nd(codes.view(at::kByte), {0, depth - codes.size(1)}).view(codes.scalar_type());
}

}  // namespace

void row_scaled_gemm(const Backend& backend, const Gemm& problem) {
  Tensor out = problem.out;
  TORCH_CHECK(problem.left.scaling == Scaling::kRows && problem.right.scaling == Scaling::kRows &&
              out.size(1) % 16 == 0 && !problem.bias.defined());
  const int64_t depth = round_up(problem.left.values.size(1), kernels::kScaleBlock);
  const Tensor left = padded_codes(problem.left.values, depth);
  const Tensor right = padded_codes(problem.right.values, depth);
  const Tensor ones = problem.right.scales.new_ones({depth / kernels::kScaleBlock});
  const bool direct = out.scalar_type() == at::kBFloat16 && out.is_contiguous() && !problem.accumulate;
  const Tensor unscaled = direct ? out : out.new_empty(out.sizes(), at::kBFloat16);
  launch(backend, kernels::BlockScaledGemm{.x = dense(left),
                                           .x_scales = dense(problem.left.scales),
                                           .x_scale_stride = 0,
                                           .weight = dense(right),
                                           .weight_scales = dense(ones),
                                           .weight_scale_stride = 0,
                                           .out = dense(unscaled),
                                           .out_stride = out.size(1),
                                           .rows = static_cast<int>(out.size(0)),
                                           .columns = static_cast<int>(out.size(1)),
                                           .depth = static_cast<int>(depth)});
  problem.accumulate ? out.addcmul_(unscaled, problem.right.scales) : at::mul_out(out, unscaled, problem.right.scales);
}

}  // namespace blockdraft::ops
