#include "data/copy_exercises.h"

#include <set>

#include <gtest/gtest.h>

#include "data/dataset.h"
#include "support/random_rows.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kVocabulary = 5000;

TEST(CopyExercises, OpeningsDifferAndHoldNoReservedToken) {
  const std::vector<int32_t> reserved{0, 7, 4999};
  std::set<std::vector<int32_t>> openings;
  for (int64_t number = 0; number < 2000; ++number) {
    const std::vector<int32_t> opening = exercise_opening(number, kVocabulary, reserved, 1);
    for (const int32_t token : opening) ASSERT_TRUE(token > 0 && token != 7 && token < 4999);
    openings.insert(opening);
  }
  EXPECT_GT(openings.size(), 1990);
  EXPECT_NE(exercise_opening(0, kVocabulary, reserved, 1), exercise_opening(0, kVocabulary, reserved, 2));
}

TEST(CopyExercises, TakeTheirShareOfTheTokensAndDisplaceNoRow) {
  Random random(0, Purpose::kBenchmark);
  const TokenRows rows = TokenRows::copy_of(random_rows(400, 1024, kVocabulary, random), kVocabulary);
  const Dataset plain(rows, {.batch_tokens = 1024, .anchors = 8});
  for (const double share : {0.1, 0.5}) {
    const Dataset mixed(rows, {.batch_tokens = 1024, .anchors = 8, .copy_share = share});
    EXPECT_EQ(mixed.counts().rows, plain.counts().rows);
    EXPECT_EQ(mixed.counts().tokens, plain.counts().tokens);
    EXPECT_EQ(mixed.counts().cut_rows, 0);
    double tokens = 0;
    for (int64_t group = 0; group < mixed.size(); ++group) {
      const PackedRows packed = mixed.pack_group(group);
      EXPECT_LE(packed.rows(), mixed.counts().most_rows_in_a_batch);
      tokens += static_cast<double>(packed.tokens.size());
    }
    EXPECT_NEAR(1 - static_cast<double>(plain.counts().tokens) / tokens, share, 0.005);
    for (const Row& row : mixed.sample(50)) EXPECT_FALSE(row.origin.empty());
  }
}

TEST(CopyExercises, AreSpreadOverLargeDataOnceTheyReachTheirLimit) {
  const std::vector<Row> rows(4000, {std::vector<int32_t>(8, 2), std::vector<uint8_t>(8, 1)});
  const Dataset data(TokenRows::copy_of(rows, kVocabulary), {.batch_tokens = 8, .anchors = 8, .copy_share = 0.9});
  EXPECT_EQ(data.counts().exercises, kMostExercises);
  const auto in_first_tenth = static_cast<double>(data.exercises_in_first(data.size() / 10).size());
  EXPECT_NEAR(in_first_tenth / kMostExercises, 0.1, 0.01);
  EXPECT_EQ(data.exercises_in_first(3 * data.size()).size(), kMostExercises);
}

}  // namespace
}  // namespace blockdraft::testing
