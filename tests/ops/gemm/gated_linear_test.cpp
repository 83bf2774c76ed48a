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

bool pays(int64_t rows, int64_t in, int64_t width, int multiprocessors) {
  return ops::wants_wide_gemm(Fuse::kIfFaster, rows, 2 * width, 2 * in, multiprocessors);
}

TEST(GatedLinear, MatchesTorch) {
  const Tensor x = at::randn({5, 7});
  const ops::Linear layer{at::randn({6, 7}), at::randn({6})};
  const auto halves = at::linear(x, layer.weight, layer.bias).chunk(2, 1);
  const Tensor result = ops::gated_linear(*cpu_fp32(), x, layer, Scaling::kNone, Glu::kSwiGlu).values;
  EXPECT_LT(relative_error(result, at::silu(halves[0]) * halves[1]), kFp32Tolerance);
}

TEST(GatedLinear, FusesOnlyWhereTheTilesKeepTheGpuBusy) {
  EXPECT_TRUE(pays(4096, 5120, 17408, 132));
  EXPECT_TRUE(pays(4096, 1024, 3072, 132));    // 3% idle, but so shallow a GEMM gains more
  EXPECT_FALSE(pays(4096, 4096, 12288, 132));  // 3% idle
  EXPECT_FALSE(pays(1024, 512, 17408, 132));   // 8.2 waves
  EXPECT_FALSE(pays(1040, 512, 16896, 132));   // whole waves, but the last rows are mostly padding
  EXPECT_FALSE(pays(256, 512, 16896, 132));    // a step of decoding
}

class GatedLinearKernel : public HopperKernelTest {
 protected:
  /// Its sums are about 1.
  ops::Linear layer_of(int64_t in, int64_t width) const { return {random({2 * width, in}, 1 / std::sqrt(in))}; }

  void check(Case shape, Glu kind) const {
    const auto [rows, in, width] = shape;
    SCOPED_TRACE(concat(rows, " x ", in, " -> ", width));
    const ops::Linear layer = layer_of(in, width);
    const Tensor x = random({rows, in}, 2);
    const Tensor expected = ops::glu_reference(at::linear(to_fp32(x), to_fp32(layer.weight)), kind);
    const Tensor result = ops::gated_linear(*fused, x, layer, Scaling::kNone, kind, Fuse::kIfPossible).values;
    EXPECT_TRUE(fused->paths().contains("gated_linear"));
    EXPECT_LT(worst_row_error(result, expected), 2 * kBf16Tolerance);
  }
};

TEST_F(GatedLinearKernel, MatchesFp32) {
  // One partial tile, more tiles than the emulator has blocks, and more steps than stages.
  for (const Case shape : cases<Case>({{17, 8, 8}, {260, 72, 136}, {40, 656, 72}},
                                      {{4096, 5120, 17408}, {4999, 5376, 1000}, {1100, 2048, 8192}})) {
    check(shape, Glu::kSwiGlu);
  }
}

TEST_F(GatedLinearKernel, TakesEveryActivation) {
  for (const Glu kind : {Glu::kGeGlu, Glu::kClampedSwiGlu}) check({33, 64, 128}, kind);
}

TEST_F(GatedLinearKernel, LeavesOtherLayersToTwoKernels) {
  const auto expect_apart = [&](const ops::Backend& backend, const Tensor& x, const ops::Linear& layer) {
    const Tensor result = ops::gated_linear(backend, x, layer, Scaling::kNone, Glu::kSwiGlu, Fuse::kIfPossible).values;
    EXPECT_TRUE(result.equal(ops::swiglu(backend, ops::linear(backend, x, layer))));
    EXPECT_FALSE(backend.paths().contains("gated_linear"));
  };
  const auto in_fp8 = make_backend(device, ops::Precision::kFp8);
  expect_apart(*portable, random({33, 64}), layer_of(64, 16));
  expect_apart(*fused, random({33, 64}), {random({32, 64}), random({32})});
  expect_apart(*fused, random({33, 72}).narrow(1, 8, 64), layer_of(64, 16));
  expect_apart(*in_fp8, random({33, 64}), ops::in_precision(*in_fp8, layer_of(64, 16)));

  const ops::Activation for_fp8_layer =
      ops::gated_linear(*in_fp8, random({33, 64}), layer_of(64, 128), Scaling::kRows, Glu::kSwiGlu, Fuse::kIfPossible);
  EXPECT_EQ(for_fp8_layer.quantised.scaling, Scaling::kRows);
}

// cuBLASLt's first choice adds the terms of so large a GEMM in the kernel's order, so the results have the same bits.
TEST_F(GatedLinearKernel, EqualsTwoKernelsInAGraph) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU, and large shapes";
  const c10::StreamGuard guard(new_stream(device));
  const auto compare = [&](Case shape, Glu kind) {
    const auto [rows, in, width] = shape;
    SCOPED_TRACE(concat(rows, " x ", in, " -> ", width));
    const auto backend = make_backend(device, ops::Precision::kBf16);
    backend->tuner()->freeze();
    const ops::Linear layer = layer_of(in, width);
    const Tensor x = random({rows, in});
    Tensor result;
    Graph graph([&](const Graph::Pause& /*pause*/) {
      result = ops::gated_linear(*backend, x, layer, Scaling::kNone, kind).values;
    });
    graph.run();
    graph.capture(new_graph_pool(device));
    x.copy_(random({rows, in}));
    graph.run();
    EXPECT_EQ(backend->paths().contains("gated_linear"), pays(rows, in, width, backend->info().multiprocessors));
    const Tensor apart = ops::swiglu(*backend, ops::linear(*backend, x, layer), Scaling::kNone, kind).values;
    EXPECT_EQ(result.ne(apart).sum().item<int64_t>(), 0);
  };
  for (const Case shape : {Case{4096, 5120, 17408}, {4096, 2048, 8192}, {4096, 576, 1536}, {4071, 5120, 17408}}) {
    compare(shape, Glu::kSwiGlu);
  }
  compare({4096, 5376, 21504}, Glu::kGeGlu);
}

}  // namespace
}  // namespace blockdraft::testing
