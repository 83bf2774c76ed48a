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

  void expect_twins_result() {
    const auto wide = [](const Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kBFloat16 ? tensor.to(at::kFloat) : tensor;
    };
    ops::Experts widened = experts;
    for (ops::Linear* stack : {&widened.gate_up, &widened.down}) stack->weight = wide(stack->weight);
    const Tensor out = ops::mix_experts(*fused, x, logits, experts, shared);
    const Tensor expected =
        ops::mix_experts(*twin, wide(x), wide(logits), widened, {wide(shared.out), wide(shared.gate)});
    EXPECT_EQ(fused->paths().at("experts"), "fused");
    EXPECT_LT(((out - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>(), kBf16Tolerance) << x.sizes();
  }

  Tensor x;
  Tensor logits;
  ops::Experts experts;
  ops::SharedExpert shared;
};

TEST_F(ExpertsKernel, FewAndManyVisits) {
  for (const Shape& shape : {Shape{1, 128, 64, 1, 1}, {3, 256, 128, 70, 2}, {200, 128, 64, 3, 2}}) {
    draw(shape);
    expect_twins_result();
  }
}

TEST_F(ExpertsKernel, RenormalisedWithASharedExpert) {
  draw({19, 128, 64, 5, 3});
  experts.renormalise = true;
  shared = {.out = normal({19, 128}), .gate = normal({19, 1})};
  expect_twins_result();
}

TEST_F(ExpertsKernel, TiesGoToTheEarliestExpert) {
  draw({128, 128, 64, 6, 2});
  logits = logits.round().clamp_max(0);  // with zeros of both signs
  logits.select(1, 0).zero_();           // exactly one full batch
  expect_twins_result();
}

TEST_F(ExpertsKernel, MatricesInFp8) {
  draw({9, 256, 128, 2, 2});
  for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
    stack->weight = (stack->weight * 512).to(at::kFloat8_e4m3fn);
    stack->scales = (at::rand({stack->weight.size(0)}).to(device) + 0.5) / 512;
  }
  expect_twins_result();
  for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
    const Tensor blocks = at::rand({stack->weight.size(0) / 128, stack->weight.size(1) / 128}).to(device);
    stack->scales = ops::arrange_block_scales((blocks + 0.5) / 512);
  }
  expect_twins_result();
}

TEST_F(ExpertsKernel, RealShapesGiveTheSameBitsTwice) {
  if (kernels_are_emulated()) GTEST_SKIP() << "too large for the emulator";
  draw({1000, 2048, 512, 16, 8});
  expect_twins_result();
  EXPECT_TRUE(ops::mix_experts(*fused, x, logits, experts).equal(ops::mix_experts(*fused, x, logits, experts)));
}

}  // namespace
}  // namespace blockdraft::testing
