#include "ops/moe/experts.h"

#include <ATen/ATen.h>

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
    for (ops::Linear* stack : {&fp32_experts.gate_up, &fp32_experts.down}) stack->weight = to_fp32(stack->weight);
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

TEST_F(ExpertsKernel, RealShapesGiveTheSameBitsTwice) {
  if (kernels_are_emulated()) GTEST_SKIP() << "too large for the emulator";
  draw({1000, 2048, 512, 16, 8});
  expect_matches_reference();
  EXPECT_TRUE(ops::mix_experts(*fused, x, logits, experts).equal(ops::mix_experts(*fused, x, logits, experts)));
}

}  // namespace
}  // namespace blockdraft::testing
