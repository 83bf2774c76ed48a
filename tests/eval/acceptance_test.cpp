#include "eval/acceptance.h"

#include <gtest/gtest.h>

#include "eval/eval_set.h"

namespace blockdraft::testing {
namespace {

using Ids = std::vector<int32_t>;

Ids drafted_after(const Ids& text, int64_t count) {
  const Tokens draft = lookup_draft(text, count);
  return {draft.begin(), draft.end()};
}

Ids repeated(const Ids& stretch, int times, Ids text = {}) {
  for (int i = 0; i < times; ++i) text.insert(text.end(), stretch.begin(), stretch.end());
  return text;
}

Row conversation(const Ids& prompt, const Ids& reply) { return prompt_with_reply(prompt, reply); }

TEST(Lookup, PrefersTheLongestMatchAndThenTheLatest) {
  EXPECT_EQ(drafted_after({1, 2, 3, 7, 2, 3, 8, 1, 2, 3}, 2), (Ids{7, 2}));
  EXPECT_EQ(drafted_after({3, 7, 3, 8, 3}, 1), Ids{8});
  EXPECT_EQ(drafted_after({3, 7, 3}, 5), (Ids{7, 3}));
  EXPECT_EQ(drafted_after({1, 2, 3}, 5), Ids{});
}

TEST(Lookup, CommitsWhatMatchesAndOneMore) {
  const Ids text{1, 2, 3, 4, /* reply: */ 1, 2, 3, 4, 1, 2, 9, 5};
  EXPECT_EQ(lookup_rounds(text, 4, /*block_size=*/4), (Ids{4, 2, 1}));
  EXPECT_EQ(lookup_rounds(text, 4, /*block_size=*/2), (Ids{2, 2, 2, 1}));
}

TEST(Lookup, NeverReadsAnotherRowOfTheBatch) {
  // Rounds of 4 and 2, and three of 1.
  const std::vector<Row> rows{conversation({1, 2, 3, 4}, {1, 2, 3, 4, 1, 2, 9}), conversation({9, 7}, {1, 2, 3, 4})};
  for (const int64_t batch_tokens : {11, 64}) {
    EXPECT_DOUBLE_EQ(EvalSet(rows, batch_tokens).lookup_rounds(/*drafts=*/3).acceptance_length(), 9.0 / 5);
  }
}

TEST(Loops, NeedThreeRepeatsAnd32TokensAtTheEnd) {
  const Ids sentence{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
  EXPECT_TRUE(loops(repeated(sentence, 3, {99})));
  EXPECT_FALSE(loops(repeated(sentence, 2, repeated({99}, 20))));
  EXPECT_FALSE(loops(repeated({99}, 1, repeated(sentence, 3))));
  EXPECT_TRUE(loops(repeated({7}, 32, sentence)));
  EXPECT_FALSE(loops(repeated({7}, 31, sentence)));
}

TEST(Loops, AreCountedInRepliesAndNotInPrompts) {
  const Row looping = conversation({1}, repeated({7}, 32));
  const Row looping_prompt = conversation(repeated({7}, 40), {7, 7});
  const EvalSet set({looping, looping_prompt}, 128);
  EXPECT_EQ(set.replies(), 2);
  EXPECT_EQ(set.looping(), 1);
}

}  // namespace
}  // namespace blockdraft::testing
