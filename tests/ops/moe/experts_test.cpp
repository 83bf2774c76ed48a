#include "ops/moe/experts.h"

#include <ATen/ATen.h>

#include "base/graph.h"
#include "ops/dense_support.h"
#include "ops/gemm/four_bits.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

/// The most that rounding to FP8 changes a value by.
constexpr double kFp8ActivationsTolerance = 1.0 / 16;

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

  /// Turns the drawn matrices into FP8, with scales that differ by up to 8 times. x gets values that FP8 holds
  /// exactly, with a scale for each token, so that only the input of the second product is rounded.
  void store_in_fp8(ops::Scaling scaling) {
    const Tensor codes = (x * 64).to(at::kFloat8_e4m3fn).to(at::kBFloat16);
    codes.select(1, 0).fill_(kernels::kFp8Max);
    x = codes * at::randint(-7, -4, {x.size(0), 1}).exp2().to(x.options());
    for (ops::Linear* stack : {&experts.gate_up, &experts.down}) {
      const auto scales = [&](at::IntArrayRef sizes) { return (at::rand(sizes) * 3 - 10.5).exp2().to(device); };
      const int64_t rows = stack->format.rows;
      *stack = ops::Linear::from({(stack->weight * 512).to(at::kFloat8_e4m3fn),
                                  scaling == ops::Scaling::kRows
                                      ? scales({rows})
                                      : ops::arrange_block_scales(scales({rows / 128, stack->format.columns / 128})),
                                  scaling},
                                 stack->bias);
    }
  }

  /// `tolerance` is for the fastest kernels. The portable ones never quantise activations.
  void expect_matches_reference(double tolerance = kBf16Tolerance) {
    const auto to_fp32 = [](const Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kBFloat16 ? tensor.to(at::kFloat) : tensor;
    };
    ops::Experts fp32_experts = experts;
    for (ops::Linear* stack : {&fp32_experts.gate_up, &fp32_experts.down}) {
      stack->weight = to_fp32(stack->weight);
      stack->bias = to_fp32(stack->bias);
    }
    const Tensor expected = ops::mix_experts(*reference, to_fp32(x), to_fp32(logits), fp32_experts,
                                             {to_fp32(shared.out), to_fp32(shared.gate)});
    for (const ops::SharedBackend& backend : {fused, portable}) {
      const Tensor out = ops::mix_experts(*backend, x, logits, experts, shared);
      EXPECT_EQ(backend->paths().at("experts"), "fused");
      EXPECT_LT(worst_row_error(out, expected), backend == fused ? tolerance : kBf16Tolerance) << x.sizes();
    }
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

TEST_F(ExpertsKernel, EveryBatchSizeBetweenEmptyExperts) {
  const Tensor counts = at::tensor({0, 1, 16, 17, 0, 0, 48, 50, 65, 96, 100, 128, 129, 160, 161, 0}, at::kLong);
  draw({counts.sum().item<int64_t>(), 64, 64, 48, 1});
  const Tensor choices = at::repeat_interleave(counts).mul(3).take(at::randperm(x.size(0)));
  logits.scatter_(1, choices.unsqueeze(1).to(device), 10);
  expect_matches_reference();
}

TEST_F(ExpertsKernel, SeveralTasksForEachBatch) {
  draw({18, 448, 320, 3, 2});
  expect_matches_reference();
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

TEST_F(ExpertsKernel, MatricesInFp8LeaveFewTokensUnquantised) {
  for (const ops::Scaling scaling : {ops::Scaling::kRows, ops::Scaling::kBlocks}) {
    draw({16, 256, 128, 2, 2});
    store_in_fp8(scaling);
    expect_matches_reference();
  }
}

TEST_F(ExpertsKernel, MatricesInFp8WithManyTokens) {
  for (const auto& [shape, scaling] : {std::pair(Shape{170, 128, 128, 2, 2}, ops::Scaling::kRows),
                                       {{17, 320, 192, 9, 2}, ops::Scaling::kRows},
                                       {{40, 384, 256, 3, 2}, ops::Scaling::kBlocks}}) {
    draw(shape);
    experts.down.bias = normal({experts.down.format.rows}, 0.1);
    const ops::Linear unquantised = experts.down;
    store_in_fp8(scaling);
    expect_matches_reference(kFp8ActivationsTolerance);
    experts.down = unquantised;
    expect_matches_reference();
  }
}

TEST_F(ExpertsKernel, BlocksWithScalesOfZero) {
  draw({20, 384, 256, 2, 2});
  store_in_fp8(ops::Scaling::kBlocks);
  experts.gate_up.scales.select(1, 1).zero_();
  experts.down.scales.select(0, 0).zero_();
  experts.down.scales[1][0].zero_();
  experts.down.scales[2][1].zero_();
  expect_matches_reference(kFp8ActivationsTolerance);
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
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU and large shapes";
  for (const ops::Scaling scaling : {ops::Scaling::kNone, ops::Scaling::kRows, ops::Scaling::kBlocks}) {
    draw({1000, 2048, 512, 16, 8});
    if (scaling != ops::Scaling::kNone) store_in_fp8(scaling);
    expect_matches_reference(scaling == ops::Scaling::kNone ? kBf16Tolerance : kFp8ActivationsTolerance);
    EXPECT_TRUE(ops::mix_experts(*fused, x, logits, experts).equal(ops::mix_experts(*fused, x, logits, experts)));
  }
}

TEST_F(ExpertsKernel, AGraphServesOtherRoutes) {
  if (kernels_are_emulated()) GTEST_SKIP() << "needs a GPU";
  const c10::StreamGuard guard(new_stream(device));
  draw({300, 256, 128, 8, 2});
  store_in_fp8(ops::Scaling::kRows);
  const Tensor out = ops::mix_experts(*fused, x, logits, experts);
  Graph graph([&](const Graph::Pause& /*pause*/) { out.copy_(ops::mix_experts(*fused, x, logits, experts)); });
  graph.capture(new_graph_pool(device));
  logits.select(1, 5).fill_(10);
  graph.run();
  EXPECT_TRUE(out.equal(ops::mix_experts(*fused, x, logits, experts)));
}

}  // namespace
}  // namespace blockdraft::testing
