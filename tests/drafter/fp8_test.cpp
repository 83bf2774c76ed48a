// Whole passes in FP8 against the same weights in bf16.
#include "drafter/backward.h"
#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kTokens = 48;
constexpr int64_t kBlocks = 5;
constexpr int64_t kBlockSize = 4;
constexpr int64_t kVocabulary = 208;

const DrafterConfig kDrafter{.hidden = 128,
                             .mlp_width = 192,
                             .heads = 2,
                             .kv_heads = 1,
                             .head_size = 64,
                             .block_size = kBlockSize,
                             .vocabulary = kVocabulary,
                             .target_layers = 2,
                             .max_positions = 4096,
                             .norm_eps = 1e-6,
                             .rope_theta = 1e4,
                             .taps = {0, 1},
                             .layers = {{}, {}}};

struct PassResults {
  Tensor taps;
  Tensor draft;
  Tensor loss;
  Buckets gradients;
};

/// The drafter gets random features, so that its errors are its own.
PassResults run_in(ops::Precision precision, at::Device device, const Loss& loss) {
  const auto config = Json::parse(R"({"model_type": "qwen3", "vocab_size": 208, "hidden_size": 128, "head_dim": 64,
      "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1})");
  const Target target = Target::random(TargetConfig::parse({config, "test"}), make_backend(device, precision), 1);
  const Drafter drafter = Drafter::random(kDrafter, target, 2);

  at::manual_seed(0);
  const auto ints = at::device(device).dtype(at::kInt);
  const ops::Packing packing = ops::packing_of(std::vector{kTokens}, device);
  const Tensor anchors = at::arange(kBlocks, ints) * 9 + 2;
  DrafterBatch batch{.features = at::randn({kTokens, kDrafter.feature_width()}, target.backend()->tensor_options()),
                     .positions = packing.positions,
                     .blocks = {.tokens = at::randint(kVocabulary, {kBlocks * kBlockSize}, ints),
                                .positions = (anchors.unsqueeze(1) + at::arange(kBlockSize, ints)).flatten(),
                                .anchors = {anchors, at::zeros_like(anchors), kBlockSize}},
                     .labels = at::randint(kVocabulary, {kBlocks, kBlockSize - 1}, ints)};
  batch.teacher = at::randn({kTokens, kDrafter.hidden}, batch.features.options());
  const Buckets buckets = allocate_buckets(kDrafter, ints.dtype(at::kFloat));
  DrafterGradients gradients = view_gradients(kDrafter, buckets, /*empty=*/true);
  const Tensor totals = at::zeros({kTotalCount}, device);
  forward_backward(drafter, Objective(drafter, loss, 8), batch, 3, gradients, totals);
  return {.taps = target.forward(at::randint(kVocabulary, {kTokens}, ints), packing, {.taps = kDrafter.taps}).taps,
          .draft = drafter.draft(batch.blocks, drafter.encode(batch.features, batch.positions)),
          .loss = totals[kWeightedLoss],
          .gradients = buckets};
}

/// Errors of 4% in each of a dozen GEMMs add up in squares. None at all would mean that nothing ran in FP8.
void expect_rounded(const Tensor& fp8, const Tensor& bf16) {
  EXPECT_LT(relative_error(fp8, bf16), 0.2);
  EXPECT_GT(relative_error(fp8, bf16), 0.02);
}

void expect_fp8_near_bf16(at::Device device, Loss loss) {
  const PassResults fp8 = run_in(ops::Precision::kFp8, device, loss);
  loss.head_samples = 0;
  const PassResults bf16 = run_in(ops::Precision::kBf16, device, loss);
  expect_rounded(fp8.taps, bf16.taps);
  for (size_t bucket = 0; bucket < bf16.gradients.size(); ++bucket) {
    expect_rounded(fp8.gradients[bucket], bf16.gradients[bucket]);
  }
  EXPECT_LT(relative_error(fp8.loss, bf16.loss), 1e-2);
  EXPECT_TRUE(fp8.draft.equal(bf16.draft)) << "drafting stays in bf16";
}

void expect_every_head_near_bf16(at::Device device) {
  for (const Loss& loss : {Loss{}, {.head_samples = 512}, {.mix = {.ce = 0, .kl = 1}, .head_samples = 512}}) {
    SCOPED_TRACE(concat(loss.head_samples, " samples, KL ", loss.mix.kl));
    expect_fp8_near_bf16(device, loss);
  }
}

TEST(Fp8, StaysNearBf16) { expect_every_head_near_bf16(at::kCPU); }

using Fp8Kernel = DenseKernelTest;

TEST_F(Fp8Kernel, StaysNearBf16) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  expect_every_head_near_bf16(device);
}

}  // namespace
}  // namespace blockdraft::testing
