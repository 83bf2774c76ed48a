// Whole training passes of the variants on kernels, against the same weights on the reference implementations.
#include "drafter/backward.h"
#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kTokens = 48;
constexpr int64_t kBlocks = 5;
constexpr int64_t kBlockSize = 4;
constexpr int64_t kVocabulary = 208;

struct PassResults {
  Tensor loss;
  Buckets gradients;
};

PassResults run_on(const ops::SharedBackend& backend, const std::string& variant, const Loss& loss) {
  const DrafterConfig config{.hidden = 128,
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
                             .layers = {{}},
                             .variant = make_variant(variant, {{{"selector_rank", 16}, {"markov_rank", 16}}, "test"})};
  const auto target_config = Json::parse(R"({"model_type": "qwen3", "vocab_size": 208, "hidden_size": 128,
      "head_dim": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1})");
  const Target target = Target::random(TargetConfig::parse({target_config, "test"}), backend, 1);
  const auto ints = at::device(backend->device()).dtype(at::kInt);

  // Noise makes the weights that start at zero take part.
  at::manual_seed(0);
  const Buckets weights = allocate_buckets(config, backend->tensor_options());
  initialize_weights(config, weights, 2);
  for (const Tensor& bucket : weights) bucket.add_(at::randn_like(bucket), 0.02);
  const Drafter drafter(config, backend, target.vocabulary(), weights);

  const Tensor anchors = at::arange(kBlocks, ints) * 9 + 2;
  const Tensor labels = at::randint(kVocabulary, {kBlocks, config.drafts()}, ints);
  labels[1].slice(0, 1).fill_(-1);
  const DrafterBatch batch{.features = at::randn({kTokens, config.feature_width()}, backend->tensor_options()),
                           .positions = at::arange(kTokens, ints),
                           .blocks = {.tokens = at::randint(kVocabulary, {kBlocks * kBlockSize}, ints),
                                      .positions = (anchors.unsqueeze(1) + at::arange(kBlockSize, ints)).flatten(),
                                      .anchors = {anchors, at::zeros_like(anchors), kBlockSize}},
                           .labels = labels,
                           .teacher = at::randn({kTokens, config.hidden}, backend->tensor_options())};
  const Buckets buckets = allocate_buckets(config, ints.dtype(at::kFloat));
  DrafterGradients gradients = view_gradients(config, buckets, /*empty=*/true);
  const Tensor totals = at::zeros({kTotalCount}, backend->device());
  forward_backward(drafter, Objective(drafter, loss, 8), batch, 3, gradients, totals);
  return {.loss = totals[kWeightedLoss], .gradients = buckets};
}

void expect_near(const PassResults& results, const PassResults& expected, double tolerance) {
  EXPECT_LT(relative_error(results.loss, expected.loss), 1e-2);
  for (size_t bucket = 0; bucket < expected.gradients.size(); ++bucket) {
    EXPECT_LT(relative_error(results.gradients[bucket], expected.gradients[bucket]), tolerance) << bucket;
  }
}

using VariantsKernel = DenseKernelTest;

// The tolerances allow for a rounded logit changing a row's weakest candidates.
TEST_F(VariantsKernel, TrainAsTheReferencesDo) {
  const auto plain = make_backend(device, ops::Precision::kBf16, ops::Kernels::kReference);
  const std::vector<std::pair<std::string, Loss>> runs{
      {"dflash2", {.dpace = true}}, {"dflash2", {.mix = {.ce = 0, .kl = 1}}}, {"dspark", {.overlap = true}}};
  for (const auto& [variant, loss] : runs) {
    SCOPED_TRACE(concat(variant, loss.needs_teacher() ? " with a teacher" : ""));
    expect_near(run_on(fused, variant, loss), run_on(plain, variant, loss), 0.06);
  }
}

TEST_F(VariantsKernel, DFlash2InFp8StaysNearBf16) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  expect_near(run_on(make_backend(device, ops::Precision::kFp8), "dflash2", {}), run_on(fused, "dflash2", {}), 0.2);
}

}  // namespace
}  // namespace blockdraft::testing
