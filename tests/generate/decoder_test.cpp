#include "generate/decoder.h"

#include "eval/eval_set.h"
#include "eval/replay.h"
#include "generate/replies.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kVocabulary = 16;

/// Heads have sizes that the kernels take.
TargetConfig target_config(const std::string& family) {
  Json keys{
      {"model_type", family},   {"vocab_size", kVocabulary}, {"hidden_size", 128},       {"intermediate_size", 128},
      {"num_hidden_layers", 2}, {"num_attention_heads", 4},  {"num_key_value_heads", 2}, {"head_dim", 64}};
  if (family.starts_with("qwen3_5")) {
    keys.update({{"full_attention_interval", 2},
                 {"linear_num_key_heads", 1},
                 {"linear_num_value_heads", 2},
                 {"linear_key_head_dim", 128},
                 {"linear_value_head_dim", 128}});
  }
  if (family == "qwen3_moe")
    keys.update({{"num_experts", 4}, {"num_experts_per_tok", 4}, {"moe_intermediate_size", 64}});
  return TargetConfig::parse({keys, family});
}

DrafterConfig drafter_config() {
  return {.hidden = 128,
          .mlp_width = 128,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 64,
          .block_size = 8,
          .vocabulary = kVocabulary,
          .target_layers = 2,
          .max_positions = 4096,
          .mask_token = 3,
          .norm_eps = 1e-6,
          .rope_theta = 1e4,
          .taps = {0, 1},
          .layers = {{.window = 12, .causal = true}, {}}};
}

std::vector<int32_t> random_tokens(int64_t count) {
  Random random(count, Purpose::kBenchmark);
  std::vector<int32_t> tokens(count);
  std::ranges::generate(tokens, [&] { return random.below(kVocabulary); });
  return tokens;
}

Tensor one_pass_logits(const Target& target, const std::vector<int32_t>& text) {
  const at::Device device = target.backend()->device();
  const Tensor hidden =
      target.forward(at::tensor(text).to(device), ops::packing_of({std::ssize(text)}, device), {.final_hidden = true})
          .final_hidden;
  return ops::linear(*target.backend(), hidden, target.vocabulary().head);
}

const auto families = ::testing::Values("qwen3", "qwen3_5_text", "qwen3_moe");

class Decoding : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Families, Decoding, families);

TEST_P(Decoding, TokenByTokenGivesTheLogitsOfOnePass) {
  const Target target = Target::random(target_config(GetParam()), cpu_fp32(), 0);
  const std::vector<int32_t> text = random_tokens(1000);
  const Tensor expected = one_pass_logits(target, text);
  CachedTarget cached(target, {.sequences = 2, .capacity = 1000});
  for (const auto& [first, last] : {std::pair(1, 66), {63, 66}, {64, 66}, {65, 66}, {990, 1000}}) {
    const std::vector<Admission> prompts{{Tokens(text).last(5), 0}, {Tokens(text).first(first), 1}};
    EXPECT_LT(relative_error(cached.prefill(prompts).logits[1], expected[first - 1]), kFp32Tolerance) << first;
    for (int length = first; length < last; ++length) {
      const ops::Step step{{at::tensor({1}), at::tensor({length})}, ops::chain(1, 1, at::kCPU, text[length])};
      EXPECT_LT(relative_error(cached.step(step).logits[0], expected[length]), kFp32Tolerance) << length;
    }
  }
}

/// Rounding may flip a near tie between passes of different widths, so each token need only be nearly the best.
class DecodingOnGpu : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    backend = make_backend(parse_device("cuda"), ops::Precision::kBf16);
    target = Target::random(target_config(GetParam()), backend, 0);
  }

  double largest_shortfall(const Prompt& prompt, const Reply& reply) const {
    std::vector<int32_t> text = prompt.tokens;
    text.insert(text.end(), reply.tokens.begin(), reply.tokens.end() - 1);
    const Tensor logits = one_pass_logits(*target, text).slice(0, -std::ssize(reply.tokens)).cpu().to(at::kFloat);
    const Tensor chosen = logits.gather(1, at::tensor(reply.tokens).to(at::kLong).unsqueeze(1));
    return ((logits.amax(1, true) - chosen).max() / logits.std()).item<double>();
  }

  static constexpr double kNearTie = 0.1;  // in deviations of the logits
  ops::SharedBackend backend;
  std::optional<Target> target;
};
INSTANTIATE_TEST_SUITE_P(Families, DecodingOnGpu, families);

TEST_P(DecodingOnGpu, RoundsInAGraphChooseWhatOnePassWould) {
  const Drafter drafter = Drafter::random(drafter_config(), *target, 0);
  for (const Speculation& speculation : {Speculation{}, {&drafter}, {&drafter, 63}, {&drafter, 300}}) {
    Decoder decoder(*target, speculation, {.max_new_tokens = 200}, 150);
    for (const int64_t length : {150, 1}) {
      Prompt prompt{random_tokens(length)};
      const Decoded decoded = decoder.decode(prompt);
      EXPECT_LT(largest_shortfall(prompt, decoded.reply), kNearTie) << speculation.tree_budget << ", " << length;
      if (speculation.drafter == nullptr) continue;
      const EvalSet set({prompt_with_reply(prompt.tokens, decoded.reply.tokens)}, 1024);
      const Tensor accepted = accepted_drafts(*target, drafter, set.batches()[0], {&speculation.tree_budget, 1});
      const std::vector<ReplyRounds> replayed = set.replay(0, accepted[0]);
      EXPECT_NEAR(std::ssize(replayed[0].rounds), std::ssize(decoded.rounds), 6)
          << speculation.tree_budget << ", " << length;
    }
  }
  EXPECT_TRUE(backend->all_fused()) << Json(backend->paths()).dump();
}

TEST_P(DecodingOnGpu, BatchedRepliesChooseWhatOnePassWould) {
  std::vector<Prompt> prompts(40);
  for (int64_t i = 0; i < 40; ++i) prompts[i].tokens = random_tokens(1 + i * i % 131);
  for (Prompt& prompt : std::span(prompts).first(30)) prompt.tokens.insert(prompt.tokens.begin(), 50, 7);  // shared
  std::vector<Reply> replies(prompts.size());
  generate_replies(*target, prompts, {.max_new_tokens = 40, .stop_tokens = {5}},
                   [&](int64_t index, Reply reply) { replies[index] = std::move(reply); }, {.max_sequences = 11});
  for (size_t i = 0; i < prompts.size(); ++i) EXPECT_LT(largest_shortfall(prompts[i], replies[i]), kNearTie) << i;
  EXPECT_TRUE(backend->all_fused()) << Json(backend->paths()).dump();
}

}  // namespace
}  // namespace blockdraft::testing
