#include "eval/statistics.h"

#include <gtest/gtest.h>

#include "base/random.h"
#include "eval/comparison.h"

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

TEST(Statistics, APairedIntervalLeavesOutWhatBothSidesShare) {
  std::vector<ReplyRounds> ours;
  std::vector<ReplyRounds> baseline;
  for (int32_t length = 1; length <= 6; ++length) {  // replies differ by far, and ours gains one token in every round
    ours.push_back({"a", 3, std::vector<int32_t>(4, length + 1)});
    baseline.push_back({"a", 3, std::vector<int32_t>(4, length)});
  }
  for (auto* side : {&ours, &baseline}) side->push_back({"b", 3, {}});
  const Json gain = compare_rounds(ours, baseline);
  for (const Json& figure : {gain["difference"], gain["interval"][0], gain["interval"][1]}) {
    EXPECT_NEAR(figure.get<double>(), 1, 1e-12);
  }
  EXPECT_EQ(gain["by_source"][0]["difference"], gain["difference"]);
  EXPECT_TRUE(gain["by_source"][1]["difference"].is_null());
}

}  // namespace
}  // namespace blockdraft
