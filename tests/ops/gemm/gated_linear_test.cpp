#include "ops/gemm/gated_linear.h"

#include "base/graph.h"
#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using ops::Fuse;
using ops::Glu;
using ops::Scaling;
using Case = std::array<int64_t, 3>;  // rows, in, width

TEST(GatedLinear, MatchesTorch) {
  const Tensor x = at::randn({5, 7});
  const ops::Linear layer{at::randn({6, 7}), at::randn({6})};
  const auto halves = at::linear(x, layer.weight, layer.bias).chunk(2, 1);
  const Tensor result = ops::gated_linear(*cpu_fp32(), x, layer, Scaling::kNone, Glu::kSwiGlu).values;
  EXPECT_LT(relative_error(result, at::silu(halves[0]) * halves[1]), kFp32Tolerance);
}

TEST(GatedLinear, FusesOnlyWhereTheTilesKeepTheGpuBusy) {
  EXPECT_TRUE(ops::gated_kernel_pays(4096, 17408, 132));
  EXPECT_TRUE(ops::gated_kernel_pays(4096, 3072, 132));
  EXPECT_FALSE(ops::gated_kernel_pays(1024, 17408, 132));  // 8.2 waves
  EXPECT_FALSE(ops::gated_kernel_pays(1040, 16896, 132));  // whole waves, but the last rows are mostly padding
  EXPECT_FALSE(ops::gated_kernel_pays(256, 16896, 132));   // a step of decoding
}

class GatedLinearKernel : public DenseKernelTest {
 protected:
  void SetUp() override {
    DenseKernelTest::SetUp();
    if (!IsSkipped() && !fused->may_use_hopper()) GTEST_SKIP() << "needs Hopper";
  }

  /// Rows of either operand differ in size, so that a wrong scale shows. The sums are about 1.
  Tensor uneven(int64_t rows, int64_t in, double deviation = 1) const {
    return random({rows, in}, deviation).mul_(random({rows, 1}, 0.5).exp());
  }

  ops::Linear layer_of(const ops::Backend& backend, int64_t in, int64_t width) const {
    return ops::in_precision(backend, {uneven(2 * width, in, 1 / std::sqrt(in))});
  }

  /// Against fp32 on the same rounded operands. The worst row counts, so that one wrong tile shows.
  void check(ops::Precision precision, Case shape, Glu kind = Glu::kSwiGlu) const {
    const auto [rows, in, width] = shape;
    SCOPED_TRACE(concat(rows, " x ", in, " -> ", width));
    const auto backend = make_backend(device, precision);
    const ops::Linear layer = layer_of(*backend, in, width);
    const Tensor x = uneven(rows, in);
    const auto exact = [](const ops::Operand& operand) {
      return operand.scaling == Scaling::kNone ? to_fp32(operand.values) : ops::dequantise(operand);
    };
    const Tensor left = exact(ops::scaled_as(*backend, x, layer.input_scaling(rows)));
    const Tensor expected = ops::glu_reference(at::linear(left, exact(layer.operand())), kind);
    const Tensor result = ops::gated_linear(*backend, x, layer, Scaling::kNone, kind, Fuse::kIfPossible).values;
    EXPECT_TRUE(backend->paths().contains("gated_linear"));
    EXPECT_LT(((result - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>(), 2 * kBf16Tolerance);
  }

  // One partial tile, more tiles than the emulator has blocks, and more steps than stages.
  const std::vector<Case> shapes_ = cases<Case>({{17, 16, 8}, {260, 48, 136}, {40, 656, 72}},
                                                {{4096, 5120, 17408}, {4999, 5376, 1000}, {1100, 2048, 8192}});
};

TEST_F(GatedLinearKernel, MatchesFp32) {
  for (const Case shape : shapes_) check(ops::Precision::kBf16, shape);
}

TEST_F(GatedLinearKernel, MatchesFp32InFp8) {
  for (const Case shape : shapes_) check(ops::Precision::kFp8, shape);
}

TEST_F(GatedLinearKernel, TakesEveryActivation) {
  for (const Glu kind : {Glu::kGeGlu, Glu::kClampedSwiGlu}) {
    for (const auto precision : {ops::Precision::kBf16, ops::Precision::kFp8}) check(precision, {33, 64, 128}, kind);
  }
}

TEST_F(GatedLinearKernel, QuantisesForTheNextLayer) {
  const auto backend = make_backend(device, ops::Precision::kFp8);
  const ops::Linear layer = layer_of(*backend, 64, 256);
  const Tensor x = uneven(33, 64);
  const auto result = [&](Scaling scaling) {
    return ops::gated_linear(*backend, x, layer, scaling, Glu::kSwiGlu, Fuse::kIfPossible);
  };
  for (const Scaling scaling : {Scaling::kRows, Scaling::kBlocks}) {
    const ops::Operand quantised = result(scaling).quantised;
    EXPECT_EQ(quantised.scaling, scaling);
    EXPECT_LT(relative_error(ops::dequantise(quantised), result(Scaling::kNone).values), kFp8Tolerance);
  }
}

TEST_F(GatedLinearKernel, LeavesOtherLayersToTwoKernels) {
  const auto expect_apart = [&](const ops::Backend& backend, const Tensor& x, const ops::Linear& layer) {
    const Tensor result = ops::gated_linear(backend, x, layer, Scaling::kNone, Glu::kSwiGlu, Fuse::kIfPossible).values;
    EXPECT_TRUE(result.equal(ops::swiglu(backend, ops::linear(backend, x, layer))));
    EXPECT_FALSE(backend.paths().contains("gated_linear"));
  };
  const auto in_fp8 = make_backend(device, ops::Precision::kFp8);
  expect_apart(*portable, random({33, 64}), {random({32, 64})});
  expect_apart(*fused, random({33, 64}), {random({32, 64}), random({32})});
  expect_apart(*fused, random({33, 72}).narrow(1, 8, 64), {random({32, 64})});
  expect_apart(*fused, random({33, 72}), {random({32, 72})});
  expect_apart(*in_fp8, random({3, 64}), layer_of(*in_fp8, 64, 16));  // so few rows stay in bf16
  const Tensor block_scales = ops::arrange_block_scales(random({2, 1}).to(at::kFloat).exp());
  expect_apart(*in_fp8, random({33, 128}),
               ops::Linear::from({random({256, 128}).to(at::kFloat8_e4m3fn), block_scales, Scaling::kBlocks}));
}

// cuBLASLt's first choice adds the terms of so large a GEMM in the kernel's order, so the results have the same bits.
TEST_F(GatedLinearKernel, EqualsTwoKernelsInAGraph) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU, and large shapes";
  const c10::StreamGuard guard(new_stream(device));
  const auto compare = [&](ops::Precision precision, Case shape, Glu kind) {
    const auto [rows, in, width] = shape;
    SCOPED_TRACE(concat(name_of(precision), ", ", rows, " x ", in, " -> ", width));
    const auto backend = make_backend(device, precision);
    backend->tuner()->freeze();
    const ops::Linear layer = layer_of(*backend, in, width);
    const Scaling scaling = layer.input_scaling(rows);
    const Tensor x = uneven(rows, in);
    ops::Operand result;
    Graph graph([&](const Graph::Pause& /*pause*/) {
      result = ops::scaled_as(*backend, ops::gated_linear(*backend, x, layer, scaling, kind), scaling);
    });
    graph.run();
    graph.capture(new_graph_pool(device));
    x.copy_(uneven(rows, in));
    graph.run();
    EXPECT_EQ(backend->paths().contains("gated_linear"),
              ops::gated_kernel_pays(rows, width, backend->info().multiprocessors));
    const ops::Operand apart =
        ops::scaled_as(*backend, ops::swiglu(*backend, ops::linear(*backend, x, layer), scaling, kind), scaling);
    EXPECT_EQ(result.values.view(at::kByte).ne(apart.values.view(at::kByte)).sum().item<int64_t>(), 0);
    EXPECT_TRUE(scaling == Scaling::kNone || result.scales.equal(apart.scales));
  };
  for (const auto precision : {ops::Precision::kBf16, ops::Precision::kFp8}) {
    for (const Case shape : {Case{4096, 5120, 17408}, {4096, 2048, 8192}, {4096, 576, 1536}, {1999, 5120, 17408}}) {
      compare(precision, shape, Glu::kSwiGlu);
    }
    compare(precision, {4096, 5376, 21504}, Glu::kGeGlu);
  }
}

}  // namespace
}  // namespace blockdraft::testing
