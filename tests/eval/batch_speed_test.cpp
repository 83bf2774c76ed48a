#include "eval/batch_speed.h"

#include "eval/full_batch.h"
#include "generate/decoder.h"
#include "generate/small_models.h"

namespace blockdraft::testing {
namespace {

TEST(TextsInFlight, AreSpreadOverTheRoundsOfAllReplies) {
  const EvalPrompts data{.prompts = {{{7}}, {{8}}, {{9, 9}}}, .replies = {{{1, 2}}, {{3}}, {{4, 5, 6, 7}}}};
  EXPECT_EQ(texts_in_flight(data, 4), (TokenLists{{7}, {9, 9}, {9, 9, 4}, {9, 9, 4, 5}}));
  EXPECT_EQ(texts_in_flight(data, 1), (TokenLists{{9, 9, 4}}));
  EXPECT_EQ(std::ranges::count(texts_in_flight(data, 40), std::vector{7}), 10);
}

class FullBatches : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Families, FullBatches, ::testing::Values("qwen3", "qwen3_5_text"));

TEST_P(FullBatches, WriteWhatEachTextGetsAlone) {
  constexpr int64_t kSteps = 14;
  const Target target = Target::random(target_config(GetParam()), cpu_fp32(), 0);
  const Drafter drafter = Drafter::random(drafter_config(), target, 0);
  const Sampling sampling{.temperature = 0.7, .seed = 1};
  const TokenLists texts{random_tokens(1), random_tokens(60), random_tokens(2100)};  // the last takes two chunks
  for (const Drafter* speculating : {static_cast<const Drafter*>(nullptr), &drafter}) {
    FullBatch batch(target, speculating, sampling, texts, kSteps);
    TokenLists written(texts.size());
    for (int64_t step = 0; step < kSteps; ++step) {
      const Tensor tokens = batch.step().contiguous();
      EXPECT_EQ(tokens.size(1), speculating != nullptr ? 8 : 1);
      for (int64_t row = 0; row < tokens.size(0); ++row) {
        const Tokens all(tokens[row].const_data_ptr<int32_t>(), tokens.size(1));
        written[row].insert(written[row].end(), all.begin(), std::ranges::find(all, -1));
      }
    }
    for (size_t row = 0; row < texts.size(); ++row) {
      Decoder alone(target, {}, {1 + std::ssize(written[row]), {}, sampling}, std::ssize(texts[row]));
      const std::vector<int32_t> expected = alone.decode({texts[row], row + 1}).reply.tokens;
      EXPECT_EQ(written[row], std::vector(expected.begin() + 1, expected.end())) << row;
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
