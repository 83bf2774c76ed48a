#include "data/copy_exercises.h"

#include <gtest/gtest.h>

#include "data/dataset.h"
#include "support/random_rows.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kVocabulary = 5000;

TEST(CopyExercises, TrainOnlyWhatStandsEarlierInTheRowAndHoldNoReservedToken) {
  const CopySettings settings{.vocabulary = kVocabulary, .reserved = {0, 7, 4999}};
  const std::vector<int32_t> sample{7, 11, 12, 0, 13};
  for (int64_t number = 0; number < 200; ++number) {
    const int64_t length = 2 + number * 3;
    const Row row = copy_exercise(length, sample, settings, Random(1, Purpose::kExercises, {number}));
    ASSERT_EQ(std::ssize(row.tokens), length);
    ASSERT_EQ(std::ssize(row.trained), length);
    EXPECT_TRUE(length < 32 || row.has_anchor()) << length;
    const std::span<const int32_t> tokens = row.tokens;
    for (int64_t index = 0, start = 0; index < length; ++index) {
      ASSERT_TRUE(tokens[index] > 0 && tokens[index] != 7 && tokens[index] < 4999);
      if (row.trained[index] == 0) {
        start = index + 1;
      } else {
        EXPECT_FALSE(std::ranges::search(tokens.first(start), tokens.subspan(start, index + 1 - start)).empty());
      }
    }
  }
}

TEST(CopyExercises, TakeTheirShareOfTheTokensAndDisplaceNoRow) {
  Random random(0, Purpose::kBenchmark);
  const TokenRows rows = TokenRows::copy_of(random_rows(400, 1024, kVocabulary, random), kVocabulary);
  const Dataset plain(rows, {.batch_tokens = 1024, .anchors = 8});
  for (const double share : {0.1, 0.5}) {
    const Dataset mixed(rows, {.batch_tokens = 1024, .anchors = 8, .copying = {share, kVocabulary}});
    EXPECT_EQ(mixed.counts().rows, plain.counts().rows);
    EXPECT_EQ(mixed.counts().tokens, plain.counts().tokens);
    EXPECT_EQ(mixed.counts().cut_rows, 0);
    double tokens = 0;
    for (int64_t group = 0; group < mixed.size(); ++group) {
      const PackedRows packed = mixed.pack_group(group);
      EXPECT_LE(packed.rows(), mixed.counts().most_rows_in_a_batch);
      EXPECT_EQ(packed.tokens, mixed.pack_group(group).tokens);
      tokens += static_cast<double>(packed.tokens.size());
    }
    EXPECT_NEAR(1 - static_cast<double>(plain.counts().tokens) / tokens, share, 0.005);
    for (const Row& row : mixed.sample(50)) EXPECT_FALSE(row.origin.empty());
  }
}

TEST(CopyExercises, AnchorsFollowTheWeightsOfTheirRows) {
  PackedRows rows;
  for (int row = 0; row < 2; ++row) rows.append({std::vector<int32_t>(500, 1), std::vector<uint8_t>(500, 1)});
  double in_second = 0;
  for (int64_t draw = 0; draw < 500; ++draw) {
    const std::vector<int32_t> anchors =
        sample_anchors(rows, std::array{1.0, 2.0}, 10, Random(0, Purpose::kAnchors, {draw}));
    ASSERT_EQ(anchors.size(), 10);
    ASSERT_EQ(std::ranges::adjacent_find(anchors, std::greater_equal()), anchors.end());
    in_second += static_cast<double>(std::ranges::count_if(anchors, [](int32_t anchor) { return anchor >= 500; }));
  }
  EXPECT_NEAR(in_second / 5000, 2.0 / 3, 0.025);
}

}  // namespace
}  // namespace blockdraft::testing
