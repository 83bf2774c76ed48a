#include "train/pipeline/schedule.h"

#include <gtest/gtest.h>

namespace blockdraft {
namespace {

/// Over 110 steps, of which 10 warm up.
double rate(OptimizerConfig::Schedule kind, int64_t step) {
  const RunConfig config{.optimizer = {.schedule = kind, .lr = 2, .warmup = 0.091}};
  return Schedule{.config = config, .length = {.steps = 110}}.learning_rate(step);
}

TEST(Schedule, ARunThatIsShortenedInItsWarmUpKeepsItsSlopeAndStillDecays) {
  const RunConfig config{.optimizer = {.schedule = OptimizerConfig::kWarmupStableDecay, .lr = 2}};
  const Schedule schedule{.config = config,
                          .length = {.steps = 50, .extended_after = 10, .kept_warmup = 10, .kept_ramp = 100}};
  EXPECT_DOUBLE_EQ(schedule.learning_rate(11), 0.22);
  EXPECT_NEAR(schedule.learning_rate(50), 2.0 / 12, 1e-12);
}

TEST(Schedule, EveryKindWarmsUpAlikeAndThenGoesItsOwnWay) {
  for (const auto kind : {OptimizerConfig::kCosine, OptimizerConfig::kConstant, OptimizerConfig::kWarmupStableDecay}) {
    EXPECT_DOUBLE_EQ(rate(kind, 5), 1);
    EXPECT_DOUBLE_EQ(rate(kind, 11), 2);
    EXPECT_GT(rate(kind, 110), 0);
  }
  EXPECT_DOUBLE_EQ(rate(OptimizerConfig::kCosine, 61), 1);
  EXPECT_DOUBLE_EQ(rate(OptimizerConfig::kConstant, 110), 2);
  const auto decaying = std::llround(100 * Schedule::kDecayShare);
  EXPECT_DOUBLE_EQ(rate(OptimizerConfig::kWarmupStableDecay, 110 - decaying), 2);
  EXPECT_NEAR(rate(OptimizerConfig::kWarmupStableDecay, 111 - decaying / 2), 1, 1e-12);
}

}  // namespace
}  // namespace blockdraft
