// Token mixers that write FP8 for the GEMM after them, in each kind of pass.
#include "generate/small_models.h"
#include "generate/stage_caches.h"

namespace blockdraft::testing {
namespace {

using ops::Scaling;

/// Random weights, with the projections in FP8.
class Fp8Weights final : public WeightSource {
 public:
  Fp8Weights(const ops::Backend& backend, Scaling scaling) : drawn_(backend, 0), scaling_(scaling) {}

  ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) override {
    constexpr double kScale = 0.01;
    ops::Linear layer = drawn_.read(parts, storage);
    if (!may_be_quantised(storage)) return layer;
    const auto scales = [&](at::IntArrayRef sizes) { return layer.weight.new_full(sizes, kScale, at::kFloat); };
    const ops::WeightFormat& format = layer.format;
    return ops::Linear::from({layer.weight.div(kScale).to(at::kFloat8_e4m3fn),
                              scaling_ == Scaling::kRows
                                  ? scales({format.rows})
                                  : ops::arrange_block_scales(scales({format.rows / 128, format.columns / 128})),
                              scaling_});
  }

  at::TensorOptions options() const override { return drawn_.options(); }

 private:
  RandomWeights drawn_;
  Scaling scaling_;
};

/// Has another mixer write bf16, which leaves the quantising to a pass of its own.
class InBf16 final : public TokenMixer {
 public:
  explicit InBf16(TokenMixer& mixer) : mixer_(mixer) {}

  ops::Activation attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern, Scaling /*scaling*/) override {
    return mixer_.attend(layer, q, k, v, pattern, Scaling::kNone);
  }

  ops::Activation recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                        Scaling /*scaling*/) override {
    return mixer_.recur(layer, inputs, weights, Scaling::kNone);
  }

 private:
  TokenMixer& mixer_;
};

enum Pass : uint8_t { kPackedRows, kFirstChunk, kLaterChunk, kStep, kStepAndChunksAndPadding };

struct Outcome {
  std::vector<Tensor> taps;   // of each pass
  std::vector<Pass> unfused;  // those in which a mixer returned bf16
};

class FusedQuantisingKernel : public KernelTest {
 protected:
  static constexpr int64_t kTokens = 20;  // of each pass. Fewer would be multiplied in bf16

  void SetUp() override {
    KernelTest::SetUp();
    if (device.is_cuda() && !ops::multiplies_blocks(*fused)) GTEST_SKIP() << "needs a GPU that multiplies FP8 blocks";
  }

  /// Runs each kind of pass in turn.
  Outcome run(const TargetConfig& config, Scaling scaling, bool in_bf16) const {
    Fp8Weights weights(*fused, scaling);
    Stage stage(config, {fused, {0, config.layers}}, weights, [](int64_t /*layers*/) {});
    const StageCaches caches(config, stage, {.sequences = kTokens, .pages = kTokens});
    const auto ints = [&](const std::vector<int32_t>& values) { return at::tensor(values).to(device); };
    const ops::Packing packing = ops::packing_of({kTokens - 3, 3}, device);
    at::manual_seed(0);

    Outcome outcome;
    const auto forward = [&](Pass pass, TokenMixer&& mixer) {
      // The mixers have `fused`, so this one records only what the layers themselves launch.
      stage.set_backend(
          std::make_shared<ops::Backend>(device, ops::BackendOptions{fused->precision()}, fused->tuner()));
      Residual stream{at::randn({kTokens, config.hidden}).to(fused->tensor_options())};
      InBf16 plain(mixer);
      outcome.taps.push_back(
          stage.forward(config.layers, stream, packing.positions, in_bf16 ? plain : mixer, {{1}}).taps);
      if (stage.backend()->paths().contains("quantise")) outcome.unfused.push_back(pass);
    };
    const std::vector<int32_t> tokens(kTokens);
    forward(kPackedRows, PackedMixer(*fused, packing));
    forward(kFirstChunk, PrefillMixer(caches, {{{tokens}}}, {}));
    forward(kLaterChunk, PrefillMixer(caches, {{{.tokens = tokens, .start = kTokens}}}, {}));

    std::vector<int32_t> lengths(kTokens);
    lengths[0] = 2 * kTokens;
    const Tensor sequences = at::arange(kTokens, packing.positions.options());
    forward(kStep,
            StepMixer(caches, {{sequences, ints(lengths), caches.full.page_table}, ops::chain(kTokens, 1, device)}));

    const ops::Step step{{ints({1, 2}), ints({1, 1}), caches.full.page_table}, ops::chain(2, 1, device)};
    const std::vector<Chunk> chunks{{Tokens(tokens).first(9), 0, 2 * kTokens + 1}, {Tokens(tokens).first(5), 3}};
    forward(kStepAndChunksAndPadding, PrefillMixer(caches, chunks, step));
    return outcome;
  }

  /// Returns the unfused passes.
  std::vector<Pass> expect_same_bits(const TargetConfig& config, Scaling scaling) const {
    const Outcome actual = run(config, scaling, /*in_bf16=*/false);
    const Outcome expected = run(config, scaling, /*in_bf16=*/true);
    EXPECT_EQ(expected.unfused.size(), expected.taps.size());
    for (size_t pass = 0; pass < actual.taps.size(); ++pass) {
      EXPECT_TRUE(actual.taps[pass].equal(expected.taps[pass])) << "pass " << pass;
    }
    return actual.unfused;
  }
};

TEST_F(FusedQuantisingKernel, TheDeltaRuleAndGatedAttention) {
  const TargetConfig config = target_config("qwen3_5_text");
  EXPECT_EQ(expect_same_bits(config, Scaling::kRows), std::vector{kStep});
  EXPECT_EQ(expect_same_bits(config, Scaling::kBlocks), std::vector<Pass>{});
}

TEST_F(FusedQuantisingKernel, AttentionWithNoGate) {
  EXPECT_EQ(expect_same_bits(target_config("qwen3", /*head_size=*/128), Scaling::kBlocks),
            (std::vector{kStep, kStepAndChunksAndPadding}));
}

}  // namespace
}  // namespace blockdraft::testing
