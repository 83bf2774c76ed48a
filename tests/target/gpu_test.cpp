// Causal attention and whole layers on a GPU. tests/python/test_target_gpu.py compares them with transformers.
#include <ATen/ATen.h>

#include "base/graph.h"
#include "ops/gemm/gated_linear.h"
#include "support/backends.h"
#include "target/cost.h"
#include "target/target.h"

namespace blockdraft::testing {
namespace {

using Lengths = std::vector<int64_t>;

constexpr int64_t kTokens = 1024;
const Lengths kCaptured{kTokens, 0, 0, 0, 0, 0, 0, 0};
const Lengths kLaunched{1, 63, 0, 64, 65, 700, 131, 0};
constexpr const char* kLayersOf27B = R"({"model_type": "qwen3_5_text", "vocab_size": 1024, "num_hidden_layers": 4,
      "hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48})";
constexpr const char* kRoutedLayers = R"({"model_type": "qwen3_5_moe_text", "vocab_size": 1024, "num_hidden_layers": 4,
      "num_experts": 128})";

class TargetGpu : public KernelTest {
 protected:
  void SetUp() override {
    if (kernels_are_emulated()) GTEST_SKIP() << "needs a GPU";
    KernelTest::SetUp();
  }

  /// What `compute` gives for kLaunched, from a graph that was captured for kCaptured.
  Tensor launched(const std::function<Tensor(const ops::Packing&)>& compute) const {
    synchronize(current_stream(device));
    const c10::StreamGuard guard(new_stream(device));
    const ops::Packing packing = ops::packing_of(kCaptured, device);
    const ops::Packing other = ops::packing_of(kLaunched, device);
    const Tensor result = compute(packing);
    Graph graph([&](const Graph::Pause& /*pause*/) { result.copy_(compute(packing)); });
    graph.capture(new_graph_pool(device));
    packing.positions.copy_(other.positions);
    packing.row_bounds.copy_(other.row_bounds);
    graph.run();
    return result.cpu();
  }

  void expect_graph_equals_eager(const char* json) const {
    const TargetConfig config = TargetConfig::parse({Json::parse(json), "test"});
    const Tensor tokens = at::randint(config.vocabulary, {kTokens}, at::kInt).to(device);
    for (const ops::SharedBackend& backend : {fused, portable}) {
      const Target target = Target::random(config, backend, 1);
      const auto forward = [&](const ops::Packing& packing) {
        const TargetOutput output = target.forward(tokens, packing, {.taps = {0, 1}, .final_hidden = true});
        return at::cat({output.taps, output.final_hidden}, 1);
      };
      const Tensor from_graph = launched(forward);
      EXPECT_EQ(relative_error(from_graph, forward(ops::packing_of(kLaunched, device))), 0);
      EXPECT_GT(relative_error(from_graph, forward(ops::packing_of(kCaptured, device))), 0.1);
      EXPECT_TRUE(backend->all_fused()) << Json(backend->paths());
    }
  }
};

TEST_F(TargetGpu, AttentionGraphRunsOnAnotherPacking) {
  for (const int64_t size : {64, 96, 128, 256}) {
    const Tensor qkv = at::randn({kTokens, 10, size}, fused->tensor_options());
    const auto attend = [](const ops::Backend& backend, const Tensor& heads, const ops::Packing& packing) {
      const auto parts = heads.split_with_sizes({6, 2, 2}, 1);
      return ops::causal_attention(backend, parts[0], parts[1], parts[2], packing);
    };
    const Tensor expected = attend(*reference, qkv.to(at::kFloat), ops::packing_of(kLaunched, device));
    const Tensor out = launched([&](const ops::Packing& packing) { return attend(*fused, qkv, packing); });
    EXPECT_LT(relative_error(out, expected), kBf16Tolerance) << size;
  }
}

TEST_F(TargetGpu, LayersOfThe27BRunInAGraphOnAnotherPacking) { expect_graph_equals_eager(kLayersOf27B); }

TEST_F(TargetGpu, RoutedLayersRunInAGraphOnAnotherPacking) { expect_graph_equals_eager(kRoutedLayers); }

TEST_F(TargetGpu, CostIsWithinFivePercentOfThePeak) {
  const auto planned_over_peak = [&](const char* json, ops::Precision precision, int64_t rows, int64_t unused = 0) {
    const c10::StreamGuard guard(new_stream(device));  // which cannot reuse free memory that other tests have left
    const TargetConfig config = TargetConfig::parse({Json::parse(json), "test"});
    const ops::SharedBackend backend = make_backend(device, precision);
    const Tensor tokens = at::zeros({rows}, at::device(device).dtype(at::kInt));
    const auto forward = [&] {
      const Target target = Target::random(config, backend, 1);
      release_cached_memory(device);
      reset_peak_memory(device);
      target.forward(tokens, ops::packing_of({rows}, device), {.taps = {3}});
    };
    forward();  // tunes, and leaves the libraries their workspaces
    release_cached_memory(device);
    const int64_t before = memory_use(device).reserved + rows * config.hidden * 2;  // with the tap
    forward();
    const TargetCost cost = target_cost(config, precision, config.layers, rows);
    const auto planned = static_cast<double>(cost.layer_bytes + cost.vocabulary_bytes + cost.activation_bytes - unused);
    const double ratio = planned / static_cast<double>(memory_use(device).peak_reserved - before);
    std::cout << config.family << ", " << ops::name_of(precision) << ", " << rows
              << " rows: planned / measured = " << ratio << "\n";
    return ratio;
  };
  // The cost is that of an unfused MLP, which a run needs for some of its sizes. Hopper fuses 4,096 rows but not 3,968,
  // and then never writes the gate and up projections.
  const bool fuses_mlp = fused->may_use_hopper() && ops::wants_wide_gemm(ops::Fuse::kIfFaster, 4096, 2 * 17408,
                                                                         2 * 5120, fused->info().multiprocessors);
  const int64_t projection_bytes = int64_t{4096} * 2 * 17408 * 2;
  // In bf16 it also has room for a sublayer's result and a second sum, which go unused if the GEMMs add in place.
  const auto stream_bytes = [&](int64_t rows) { return fused->may_use_hopper() ? 2 * rows * 5120 * 2 : 0; };
  EXPECT_NEAR(planned_over_peak(kLayersOf27B, ops::Precision::kBf16, 3968, stream_bytes(3968)), 1, 0.05);
  EXPECT_NEAR(planned_over_peak(kLayersOf27B, ops::Precision::kBf16, 4096,
                                stream_bytes(4096) + (fuses_mlp ? projection_bytes : 0)),
              1, 0.05);
  EXPECT_NEAR(planned_over_peak(kRoutedLayers, ops::Precision::kBf16, 4096), 1, 0.05);
  if (fused->info().capability < 89) return;
  for (const char* json : {kLayersOf27B, kRoutedLayers})
    EXPECT_NEAR(planned_over_peak(json, ops::Precision::kFp8, 4096), 1, 0.05);
}

}  // namespace
}  // namespace blockdraft::testing
