#include "eval/statistics.h"

#include <gtest/gtest.h>

#include "base/random.h"

namespace blockdraft {
namespace {

TEST(Statistics, PoolsRoundsAndAlsoAveragesReplies) {
  const Json summary = summarise_rounds({{"a", 126, {4, 2}}, {"b", 3, {1, 1, 1, 1}}, {"c", 3, {}}}, /*drafts=*/3);
  EXPECT_EQ(summary["acceptance_length"], 10.0 / 6);
  EXPECT_EQ(summary["mean_of_replies"], 2.0);
  EXPECT_EQ(summary["by_position"], Json({2.0 / 6, 1.0 / 6, 1.0 / 6}));
  EXPECT_EQ(summary["by_source"][0]["acceptance_length"], 3.0);
  EXPECT_TRUE(summary["by_source"][0]["interval"].is_null());
  EXPECT_TRUE(summary["by_source"][2]["acceptance_length"].is_null());
  EXPECT_EQ(summary["by_context"][0]["tokens"], 8);
  EXPECT_EQ(summary["by_context"][1]["to"], 255);
}

TEST(Statistics, TheIntervalCoversTheTruthAsOftenAsItClaims) {
  Random random(1, Purpose::kBenchmark);
  int covered = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<ReplyRounds> replies(60);  // every round of a reply is the same, from 1 to 5
    for (ReplyRounds& reply : replies)
      reply.rounds.assign(1 + random.below(9), static_cast<int32_t>(1 + random.below(5)));
    const Json interval = summarise_rounds(replies, /*drafts=*/7)["interval"];
    covered += interval[0] <= 3 && interval[1] >= 3 ? 1 : 0;
  }
  EXPECT_NEAR(covered, 190, 9);  // three deviations
}

}  // namespace
}  // namespace blockdraft
