#include "ops/moe/experts.h"

#include <ATen/ATen.h>

#include "ops/gemm/four_bits.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

struct Shape {
  int64_t tokens, hidden, width, experts, chosen;
};

class ExpertsKernel : public KernelTest {
 protected:
  Tensor normal(at::IntArrayRef sizes, double deviation = 1) const {
    return (at::randn(sizes) * deviation).to(device, at::kBFloat16);
  }

  void draw(const Shape& shape) {
    at::manual_seed(shape.tokens);
    x = normal({shape.tokens, shape.hidden});
    logits = normal({shape.tokens, shape.experts});
    experts = {.gate_up = {normal({shape.experts * 2 * shape.width, shape.hidden}, 1 / std::sqrt(shape.hidden))},
               .down = {normal({shape.experts * shape.hidden, shape.width}, 1 / std::sqrt(shape.width))},
               .chosen = shape.chosen};
  }

  void expect_matches_reference() {
    const auto to_fp32 = [](const Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kBFloat16 ? tensor.to(at::kFloat) : tensor;
    };
    ops::Experts fp32_experts = experts;
    for (ops::Linear* stack : {&fp32_experts.gate_up, &fp32_experts.down}) {
      stack->weight = to_fp32(stack->weight);
      stack->bias = to_fp32(stack->bias);
    }
    const Tensor out = ops::mix_experts(*fused, x, logits, experts, shared);
    const Tensor expected = ops::mix_experts(*reference, to_fp32(x), to_fp32(logits), fp32_experts,
                                             {to_fp32(shared.out), to_fp32(shared.gate)});
    EXPECT_EQ(fused->paths().at("experts"), "fused");
    EXPECT_LT(((out - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>(), kBf16Tolerance) << x.sizes();
  }

  Tensor x;
  Tensor logits;
  ops::Experts experts;
  ops::SharedExpert shared;
};

TEST_F(ExpertsKernel, FewAndManyTokensPerExpert) {
  for (const Shape& shape : {Shape{1, 128, 64, 1, 1}, {3, 256, 128, 70, 2}, {200, 128, 64, 3, 2}}) {
    draw(shape);
    expect_matches_reference();
  }
}

TEST_F(ExpertsKernel, RenormalisedWithASharedExpert) {
  draw({19, 128, 64, 5, 3});
  experts.renormalise = true;
  shared = {.out = normal({19, 128}), .gate = normal({19, 1})};
  expect_matches_reference();
}

TEST_F(ExpertsKernel, TiesGoToTheEarliestExpert) {
  draw({128, 128, 64, 6, 2});
  logits = logits.round().clamp_max(0);  // with zeros of both signs
  logits.select(1, 0).zero_();           // exactly one full batch
  expect_matches_reference();
}

TEST_F(ExpertsKernel, MatricesInFp8) {
  draw({9, 256, 128, 2, 2});
  for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
    const Tensor scales = (at::rand({stack->format.rows}).to(device) + 0.5) / 512;
    *stack = ops::Linear::from({(stack->weight * 512).to(at::kFloat8_e4m3fn), scales, ops::Scaling::kRows});
  }
  expect_matches_reference();
  for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
    const Tensor blocks = at::rand({stack->format.rows / 128, stack->format.columns / 128}).to(device);
    *stack = ops::Linear::from({stack->weight, ops::arrange_block_scales((blocks + 0.5) / 512), ops::Scaling::kBlocks});
  }
  expect_matches_reference();
}

TEST_F(ExpertsKernel, OtherActivationsWithBiasesAndScales) {
  for (const ops::Glu activation : {ops::Glu::kGeGlu, ops::Glu::kClampedSwiGlu}) {
    draw({21, 192, 64, 3, 2});
    x *= 4;  // so that some values are clamped
    experts.activation = activation;
    experts.scales = at::tensor({0.5F, 1.0F, 3.0F}).to(device);
    for (ops::Linear* stack : {&experts.gate_up, &experts.down}) stack->bias = normal({stack->format.rows});
    expect_matches_reference();
  }
}

TEST_F(ExpertsKernel, MatricesInFourBits) {
  for (const auto& [scale_type, group] :
       {std::pair(at::kByte, 32), {at::kFloat8_e4m3fn, 16}, {at::kHalf, 64}, {at::kBFloat16, 8}, {at::kFloat, 32}}) {
    SCOPED_TRACE(scale_type);
    draw({9, 192, 64, 2, 2});
    for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
      const int64_t rows = stack->format.rows;
      const auto bytes = [&](int64_t low, int64_t high, int64_t span) {
        return at::randint(low, high, {rows, stack->format.columns / span}).to(device, at::kByte);
      };
      const Tensor scales = scale_type == at::kByte ? bytes(126, 129, group) : (bytes(3, 12, group) / 7).to(scale_type);
      const Tensor zeros = scales.element_size() > 1 ? bytes(6, 10, group) : Tensor();
      *stack = ops::four_bit_layer(bytes(0, 256, 2), scales, zeros, (at::rand({rows}).to(device) + 0.5) / 40);
    }
    expect_matches_reference();
  }
}

TEST_F(ExpertsKernel, RealShapesGiveTheSameBitsTwice) {
  if (kernels_are_emulated()) GTEST_SKIP() << "too large for the emulator";
  draw({1000, 2048, 512, 16, 8});
  expect_matches_reference();
  EXPECT_TRUE(ops::mix_experts(*fused, x, logits, experts).equal(ops::mix_experts(*fused, x, logits, experts)));
}

}  // namespace
}  // namespace blockdraft::testing
