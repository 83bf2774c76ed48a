#include <ATen/Functions.h>

#include "ops/gemm/four_bits.h"
#include "ops/gemm/gated_linear.h"
#include "ops/gemm/linear.h"
#include "ops/moe/experts.h"
#include "ops/rowwise/norm.h"
#include "ops/rowwise/rope.h"
#include "ops/rowwise/sigmoid_gate.h"
#include "ops/rowwise/swiglu.h"
#include "tools/doctor/op_cases.h"

namespace blockdraft::doctor {
namespace {

using ops::Backend;

/// The rows are many, as in training, or few, as in decoding.
template <int64_t kRows>
Outputs linear(const Backend& backend, OpInputs& draw) {
  const ops::Linear layer{draw.normal({384, 256}), draw.normal({384})};
  return {ops::linear(backend, draw.normal({kRows, 256}), ops::in_precision(backend, layer))};
}

Outputs linear_backward(const Backend& backend, OpInputs& draw) {
  const Tensor x = draw.normal({320, 256});
  const Tensor grad_out = draw.normal({320, 384});
  ops::Gradient weight = draw.gradient({384, 256});
  const Tensor layer = draw.normal({384, 256});
  ops::SavedLinear saved;
  ops::linear_and_save(backend, x, layer, saved);
  ops::linear_weight_gradient(backend, grad_out, x, weight);
  return {ops::saved_linear_backward(backend, grad_out, layer, saved, weight), weight.sum};
}

Outputs gated_linear(const Backend& backend, OpInputs& draw) {
  const ops::Linear layer{draw.normal({2 * 192, 512}, 0.05)};
  const Tensor x = draw.normal({320, 512});
  return {ops::gated_linear(backend, x, layer, ops::Scaling::kNone, ops::Glu::kSwiGlu, ops::Fuse::kIfPossible).values};
}

Outputs block_scaled_linear(const Backend& backend, OpInputs& draw) {
  const ops::Linear layer =
      ops::Linear::from({draw.floats({256, 512}, 50).to(at::kFloat8_e4m3fn),
                         ops::arrange_block_scales(draw.floats({2, 4}).exp()), ops::Scaling::kBlocks});
  return {ops::linear(backend, draw.normal({131, 512}), layer), ops::linear(backend, draw.normal({3, 512}), layer)};
}

Outputs add_rms_norm(const Backend& backend, OpInputs& draw) {
  const ops::Norm norm{draw.normal({1024})};
  const Tensor x = draw.normal({33, 1024});
  const ops::Normed normed = ops::add_rms_norm(backend, x, draw.normal(x.sizes()), norm);
  const Tensor grad_out = draw.normal(x.sizes());
  ops::Gradient weight = draw.gradient({1024});
  const Tensor grad = ops::add_rms_norm_backward(backend, grad_out, draw.normal(x.sizes()), x, norm, weight);
  return {normed.sum, normed.out, grad, weight.sum};
}

Outputs norm_rope(const Backend& backend, OpInputs& draw) {
  const Tensor heads = draw.normal({33, 4, 128});
  const ops::Norm norm{draw.normal({128})};
  const Tensor rotation = ops::rotation_table({draw.floats({64}).sigmoid()}, draw.indices({33}, 100));
  const Tensor grad = at::empty_like(heads);
  ops::Gradient weight = draw.gradient({128});
  ops::norm_rope_backward(backend, draw.normal(heads.sizes()), heads, norm, rotation, grad, weight);
  return {ops::norm_rope(backend, heads, norm, rotation), grad, weight.sum};
}

Outputs swiglu(const Backend& backend, OpInputs& draw) {
  const Tensor gate_up = draw.normal({33, 1024});
  const Tensor out = ops::swiglu(backend, gate_up);
  ops::swiglu_backward(backend, draw.normal(out.sizes()), gate_up);
  return {out, gate_up};
}

Outputs sigmoid_gate(const Backend& backend, OpInputs& draw) {
  const Tensor x = draw.normal({33, 4, 128});
  return {ops::sigmoid_gate(backend, x, draw.normal(x.sizes())).values};
}

using DrawMatrix = ops::Linear (*)(OpInputs& draw, int64_t rows, int64_t columns);

ops::Linear dense_matrix(OpInputs& draw, int64_t rows, int64_t columns) { return {draw.normal({rows, columns}, 0.1)}; }

ops::Linear fp8_matrix(OpInputs& draw, int64_t rows, int64_t columns) {
  return ops::Linear::from({draw.floats({rows, columns}, 50).to(at::kFloat8_e4m3fn),
                            draw.floats({rows}, 0.2).exp().div(512), ops::Scaling::kRows});
}

ops::Linear mxfp4_matrix(OpInputs& draw, int64_t rows, int64_t columns) {
  const Tensor codes = draw.indices({rows, columns / 2}, 256).to(at::kByte);
  const Tensor scales = draw.indices({rows, columns / 32}, 3).add(126).to(at::kByte);
  return ops::four_bit_layer(codes, scales, {}, draw.floats({rows}, 0.2).exp().div(40));
}

template <DrawMatrix kMatrix>
Outputs experts(const Backend& backend, OpInputs& draw) {
  const ops::Experts experts{
      .gate_up = kMatrix(draw, 3 * 2 * 128, 128), .down = kMatrix(draw, 3 * 128, 128), .chosen = 2};
  const Tensor x = draw.normal({21, 128});
  return {ops::mix_experts(backend, x, draw.normal({21, 3}), experts)};
}

}  // namespace

std::vector<OpCase> layer_cases() {
  return {{"linear", linear<320>},
          {"linear of few rows", linear<5>},
          {"linear backward", linear_backward},
          {"gated linear", gated_linear},
          {"FP8 linear", linear<320>, OpCase::kFp8},
          {"FP8 linear of few rows", linear<5>, OpCase::kFp8},
          {"FP8 linear backward", linear_backward, OpCase::kFp8},
          {"block-scaled linear", block_scaled_linear, OpCase::kFp8Blocks},
          {"add_rms_norm", add_rms_norm},
          {"norm_rope", norm_rope},
          {"swiglu", swiglu},
          {"sigmoid_gate", sigmoid_gate},
          {"experts", experts<dense_matrix>},
          {"FP8 experts", experts<fp8_matrix>, OpCase::kFp8},
          {"four-bit experts", experts<mxfp4_matrix>}};
}

}  // namespace blockdraft::doctor
