#include "data/row_trees.h"

#include <gtest/gtest.h>

namespace blockdraft::testing {
namespace {

constexpr int64_t kVocabulary = 3;  // so that rows also agree by chance
constexpr int64_t kBatchTokens = 32;

/// Chats whose rows mostly extend the prompt before, and now and then go back in it. Each ends with a reply.
std::vector<Row> random_turns(int64_t count, Random& random) {
  const auto grown = [&](std::vector<int32_t> tokens, int64_t more) {
    for (; more > 0; --more) tokens.push_back(static_cast<int32_t>(random.below(kVocabulary)));
    return tokens;
  };
  std::vector<Row> rows;
  for (std::vector<int32_t> prompt; std::ssize(rows) < count;) {
    if (random.below(5) == 0) prompt.resize(random.below(std::ssize(prompt) + 1));
    prompt = grown(prompt, random.below(20));
    Row& row = rows.emplace_back(grown(prompt, 2 + random.below(40)), std::vector<uint8_t>(prompt.size()));
    row.trained.resize(row.tokens.size(), 1);
  }
  return rows;
}

TokenRows in_conversations_of_seven(const std::vector<Row>& rows) {
  struct Columns {
    Row values;
    std::vector<int64_t> offsets{0};
    std::vector<int64_t> conversations;
  };
  const auto columns = std::make_shared<Columns>();
  for (const Row& row : rows) {
    std::ranges::copy(row.tokens, std::back_inserter(columns->values.tokens));
    std::ranges::copy(row.trained, std::back_inserter(columns->values.trained));
    columns->offsets.push_back(std::ssize(columns->values.tokens));
    columns->conversations.push_back(std::ssize(columns->conversations) / 7);
  }
  const Integers offsets = Integers::of(columns->offsets);
  return {{{"turns", 0, Integers::of(columns->values.tokens), offsets, Integers::of(columns->values.trained), offsets,
            Integers::of(columns->conversations), columns}},
          kVocabulary};
}

/// Moves the tokens as a drafter worker moves their features, and returns each turn's row, the latest first.
std::vector<std::vector<int32_t>> rows_rebuilt(const MicroBatch& batch) {
  std::vector<int32_t> held = batch.rows.tokens;
  for (const Branch& branch : batch.branches) {
    EXPECT_EQ(branch.place, std::ssize(held));
    std::ranges::copy(branch.own_tokens(), std::back_inserter(held));
  }
  std::vector<std::vector<int32_t>> rows;
  const auto keep = [&](size_t count) {
    std::copy_n(held.begin(), count, std::back_inserter(rows.emplace_back(batch.unseen)));
  };
  keep(batch.rows.tokens.size());
  for (const Branch& branch : batch.branches) {
    const std::vector own(held.begin() + branch.place, held.begin() + branch.place + std::ssize(branch.own_tokens()));
    std::ranges::copy(own, held.begin() + branch.fork);
    keep(branch.row.tokens.size());
  }
  return rows;
}

TEST(RowTrees, HoldEveryTurnWithinTheirLimitAndTheirAnchors) {
  Random random(0, Purpose::kBenchmark);
  const std::vector<Row> rows = random_turns(700, random);
  const SharedPrefixes prefixes(in_conversations_of_seven(rows), kBatchTokens);
  for (const int64_t limit : {100, 1000}) {
    const std::vector<RowTree> trees = prefixes.trees(limit);
    ASSERT_GT(trees.size(), 20);
    int64_t end = 0;
    for (const RowTree& tree : trees) {
      ASSERT_TRUE(std::exchange(end, tree.last + 1) <= tree.first && tree.first / 7 == tree.last / 7);
      const std::vector turns(rows.begin() + tree.first, rows.begin() + end);
      const MicroBatch batch = tree_batch(turns, {kBatchTokens, 4, random.below(2) * 6}, random);
      EXPECT_LE(std::ssize(batch.unseen) + batch.seen_tokens(), tree.tokens);
      EXPECT_LE(tree.tokens, limit);
      const std::vector<std::vector<int32_t>> rebuilt = rows_rebuilt(batch);
      ASSERT_EQ(rebuilt.size(), turns.size());
      for (size_t turn = 0; turn < turns.size(); ++turn) EXPECT_EQ(rebuilt.rbegin()[turn], turns[turn].tokens);
      int64_t anchors = std::ssize(batch.anchors);
      for (const Branch& branch : batch.branches) anchors += std::ssize(branch.anchors);
      EXPECT_TRUE(0 < anchors && anchors <= 4 * (tree.tokens + kBatchTokens - 1) / kBatchTokens) << anchors;
    }
  }
}

TEST(RowTrees, NeedAConversationColumn) {
  const std::vector<Row> same(3, {std::vector<int32_t>(30, 1), std::vector<uint8_t>(30, 1)});
  EXPECT_TRUE(SharedPrefixes(TokenRows::copy_of(same, kVocabulary), kBatchTokens).trees(100).empty());
  EXPECT_EQ(SharedPrefixes(in_conversations_of_seven(same), kBatchTokens).trees(100).at(0).shared_tokens, 60);
}

}  // namespace
}  // namespace blockdraft::testing
