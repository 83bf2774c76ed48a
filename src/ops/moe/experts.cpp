#include "ops/moe/experts.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/gemm/skinny_gemm.h"
#include "kernels/moe/experts.h"
#include "ops/gemm/four_bits.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

/// Applies one expert's part of a stack of `count`.
class ExpertLayers {
 public:
  ExpertLayers(const Linear& stack, int64_t count, at::ScalarType dtype)
      : stack_(stack), rows_(stack.format.rows / count) {
    if (stack.format.encoding == WeightFormat::kFourBits) return;
    dense_ = stack.format.quantised() ? dequantise(stack.operand()).to(dtype) : stack.weight;
  }

  Tensor apply(int64_t expert, const Tensor& x) const {
    const auto own = [&](const Tensor& all) { return all.defined() ? all.narrow(0, expert * rows_, rows_) : all; };
    return at::linear(
        x, dense_.defined() ? own(dense_) : dequantise_four_bits(stack_, expert * rows_, rows_).to(x.dtype()),
        own(stack_.bias));
  }

 private:
  const Linear& stack_;
  int64_t rows_;
  Tensor dense_;  // undefined for four bits, which are dequantised an expert at a time
};

Tensor experts_reference(const Tensor& x, const Tensor& router_logits, const Experts& experts,
                         const SharedExpert& shared) {
  const int64_t count = router_logits.size(1);
  const Tensor choices = router_logits.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, experts.chosen);
  Tensor weights = router_logits.softmax(1, at::kFloat).gather(1, choices);
  if (experts.renormalise) weights /= weights.sum(1, true);
  if (experts.scales.defined()) weights *= experts.scales.take(choices);

  Tensor sum = shared.out.defined() ? shared.out * shared.gate.to(at::kFloat).sigmoid() : at::zeros_like(x, at::kFloat);
  const ExpertLayers gate_up(experts.gate_up, count, x.scalar_type());
  const ExpertLayers down(experts.down, count, x.scalar_type());
  for (int64_t expert = 0; expert < count; ++expert) {
    const Tensor chose = choices == expert;
    const Tensor tokens = at::where(chose)[0];
    if (tokens.numel() == 0) continue;
    const Tensor out =
        down.apply(expert, glu_reference(gate_up.apply(expert, x.index_select(0, tokens)), experts.activation));
    sum.index_add_(0, tokens, out * weights.masked_select(chose).unsqueeze(1));
  }
  return sum.to(x.dtype());
}

kernels::FourBitMatrices packed_matrices(const Linear& stack) {
  // In the order of FourBitMatrices::ScaleType.
  constexpr std::array kTypes{at::kByte, at::kFloat8_e4m3fn, at::kHalf, at::kBFloat16, at::kFloat};
  const auto* type = std::ranges::find(kTypes, stack.scales.scalar_type());
  TORCH_CHECK(type != kTypes.end() && stack.scales.is_contiguous());
  return {.codes = dense(stack.weight),
          .scales = stack.scales.const_data_ptr(),
          .zeros = dense(stack.zeros),
          .row_scales = dense(stack.row_scales),
          .scale_type = static_cast<kernels::FourBitMatrices::ScaleType>(type - kTypes.begin()),
          .group = static_cast<int>(stack.format.columns / stack.scales.size(1))};
}

kernels::ExpertMatrices matrices_of(const Linear& stack) {
  if (stack.format.encoding == WeightFormat::kFourBits) return {.packed = packed_matrices(stack)};
  if (!stack.format.quantised()) return {.values = dense(stack.weight)};
  return {.codes = dense(stack.weight),
          .scales = strided(stack.scales),
          .scale_stride = static_cast<int>(stack.scales.stride(0)),
          .in_blocks = stack.format.encoding == WeightFormat::kFp8Blocks};
}

/// Whether `stack` takes Hopper's kernel. In FP8 that kernel needs quantised activations, and as in dense layers a
/// few tokens are never quantised.
bool takes_hopper_kernel(const Backend& backend, const Linear& stack, int64_t tokens) {
  if (!backend.may_use_hopper() || stack.format.encoding == WeightFormat::kFourBits) return false;
  return !stack.format.quantised() || tokens > kernels::kMaxSkinnyRows;
}

Tensor run_kernels(const Backend& backend, const Tensor& x, const Tensor& router_logits, const Experts& experts,
                   const SharedExpert& shared) {
  const int64_t tokens = x.size(0);
  const int64_t count = router_logits.size(1);
  const Tensor counts = x.new_zeros({count}, at::kInt);
  const Tensor of_expert = x.new_empty({count, tokens}, at::kInt);
  const Tensor weights = x.new_empty({tokens * experts.chosen}, at::kFloat);
  const kernels::TokenExpertPairs pairs{.counts = dense(counts),
                                        .of_expert = dense(of_expert),
                                        .weights = dense(weights),
                                        .tokens = static_cast<int>(tokens),
                                        .experts = static_cast<int>(count),
                                        .chosen = static_cast<int>(experts.chosen)};
  launch(backend, kernels::RouteTokens{.logits = dense(router_logits),
                                       .renormalise = experts.renormalise,
                                       .scales = dense(experts.scales),
                                       .pairs = pairs});

  const auto input_for = [&](const Linear& stack, const Tensor& rows) {
    return stack.format.quantised() && takes_hopper_kernel(backend, stack, tokens) ? quantise(backend, rows)
                                                                                   : Operand{rows};
  };
  const auto grouped_gemm = [&](const Operand& input, const Linear& stack, bool gated) {
    Tensor out = x.new_empty({weights.size(0), stack.format.rows / count / (gated ? 2 : 1)});
    const Tensor none;
    const bool in_fp8 = input.scaling != Scaling::kNone;
    const kernels::ExpertGemm gemm{.x = dense(in_fp8 ? none : input.values),
                                   .matrices = matrices_of(stack),
                                   .bias = dense(stack.bias),
                                   .out = dense(out),
                                   .inputs = static_cast<int>(stack.format.columns),
                                   .outputs = static_cast<int>(out.size(1)),
                                   .gated = gated,
                                   .activation = experts.activation,
                                   .pairs = pairs};
    if (takes_hopper_kernel(backend, stack, tokens)) {
      launch(backend, kernels::HopperExpertGemm{.gemm = gemm,
                                                .x_codes = dense(in_fp8 ? input.values : none),
                                                .x_scales = dense(input.scales),
                                                .multiprocessors = backend.info().multiprocessors});
    } else {
      launch(backend, gemm);
    }
    return out;
  };
  // Activations that are quantised free their bf16 values before the results are allocated.
  Operand activations = input_for(experts.down, grouped_gemm(input_for(experts.gate_up, x), experts.gate_up, true));
  const Tensor results = grouped_gemm(activations, experts.down, false);
  activations = {};
  Tensor out = x.new_empty(x.sizes());
  launch(backend, kernels::SumPairs{.results = dense(results),
                                    .shared = dense(shared.out),
                                    .shared_gate = dense(shared.gate),
                                    .out = dense(out),
                                    .width = static_cast<int>(x.size(1)),
                                    .pairs = pairs});
  return out;
}

}  // namespace

Tensor mix_experts(const Backend& backend, const Tensor& x, const Tensor& router_logits, const Experts& experts,
                   const SharedExpert& shared) {
  const int64_t count = router_logits.size(1);
  const int64_t hidden = x.size(1);
  const int64_t width = experts.down.format.columns;
  TORCH_CHECK(router_logits.size(0) == x.size(0) && experts.chosen <= count);
  TORCH_CHECK(experts.gate_up.format.rows == count * 2 * width && experts.gate_up.format.columns == hidden &&
              experts.down.format.rows == count * hidden);
  const bool supported = hidden % kernels::kExpertSizeMultiple == 0 && width % kernels::kExpertSizeMultiple == 0 &&
                         experts.chosen <= kernels::kMaxChosenExperts;
  if (!backend.fuses("experts", supported)) return experts_reference(x, router_logits, experts, shared);
  return run_kernels(backend, x, router_logits, experts, shared);
}

}  // namespace blockdraft::ops
