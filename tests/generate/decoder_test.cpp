#include "generate/decoder.h"

#include "eval/eval_set.h"
#include "eval/replay.h"
#include "generate/small_models.h"

namespace blockdraft::testing {
namespace {

const auto families = ::testing::Values("qwen3", "qwen3_5_text", "qwen3_moe", "mistral", "gemma4_text", "gpt_oss");

class Decoding : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Families, Decoding, families);

TEST_P(Decoding, TokenByTokenGivesTheLogitsOfOnePass) {
  const Target target = Target::random(target_config(GetParam()), cpu_fp32(), 0);
  const std::vector<int32_t> text = random_tokens(1000);
  const Tensor expected = one_pass_logits(target, text);
  CachedTarget cached(target, {.sequences = 2, .pages = 32, .pages_per_sequence = 16});
  for (const auto& [first, last] : {std::pair(1, 66), {63, 66}, {64, 66}, {65, 66}, {990, 1000}}) {
    const std::vector<Chunk> prompts{{Tokens(text).last(5), 0}, {Tokens(text).first(first), 1}};
    EXPECT_LT(relative_error(cached.prefill(prompts).logits[1], expected[first - 1]), kFp32Tolerance) << first;
    for (int length = first; length < last; ++length) {
      const ops::Step step{{at::tensor({1}), at::tensor({length}), cached.page_table()},
                           ops::chain(1, 1, at::kCPU, text[length])};
      EXPECT_LT(relative_error(cached.step(step).logits[0], expected[length]), kFp32Tolerance) << length;
    }
  }
}

TEST_P(Decoding, ChunksGiveTheLogitsOfOnePass) {
  const Target target = Target::random(target_config(GetParam()), cpu_fp32(), 0);
  const std::vector<int32_t> text = random_tokens(400);
  const Tensor expected = one_pass_logits(target, text);
  CachedTarget cached(target, {.sequences = 3, .pages = 21, .pages_per_sequence = 7});
  cached.prefill(std::array{Chunk{Tokens(text).first(1), 0}});
  int32_t start = 0;
  for (int32_t stepped = 1; const int32_t count : {1, 2, 1, 60, 64, 65, 3, 130}) {
    const ops::Step step{{at::tensor({0}), at::tensor({stepped}), cached.page_table()},
                         ops::chain(1, 1, at::kCPU, text[stepped])};
    const std::array chunks{Chunk{Tokens(text).first(count), 1}, Chunk{Tokens(text).subspan(start, count), 2, start}};
    start += count;
    const Tensor wanted = at::stack({expected[stepped++], expected[count - 1], expected[start - 1]});
    EXPECT_LT(relative_error(cached.prefill(chunks, step).logits, wanted), kFp32Tolerance) << start;
  }
}

class DecodingOnGpu : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    backend = make_backend(parse_device("cuda"), ops::Precision::kBf16);
    target = Target::random(target_config(GetParam()), backend, 0);
  }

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
      EXPECT_LT(largest_shortfall(*target, prompt, decoded.reply), kNearTie)
          << speculation.tree_budget << ", " << length;
      if (speculation.drafter == nullptr) continue;
      const EvalSet set({prompt_with_reply(prompt.tokens, decoded.reply.tokens)}, 1024);
      const Tensor features = row_features(*target, drafter.config(), set.batches()[0]);
      const Tensor accepted = accepted_drafts(drafter, set.batches()[0], features, {&speculation.tree_budget, 1});
      const std::vector<ReplyRounds> replayed = set.replay(0, accepted[0]);
      EXPECT_NEAR(std::ssize(replayed[0].rounds), std::ssize(decoded.rounds), 6)
          << speculation.tree_budget << ", " << length;
    }
  }
  EXPECT_TRUE(backend->all_fused()) << Json(backend->paths()).dump();
}

}  // namespace
}  // namespace blockdraft::testing
