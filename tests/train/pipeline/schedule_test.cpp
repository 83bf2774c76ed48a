#include "train/pipeline/schedule.h"

#include <gtest/gtest.h>

namespace blockdraft {
namespace {

/// Over 110 steps, of which 10 warm up.
double rate(OptimizerConfig::Schedule kind, int64_t step) {
  const RunConfig config{.optimizer = {.schedule = kind, .lr = 2, .warmup = 0.091}};
  return Schedule{.config = config, .length = {.steps = 110}}.learning_rate(step);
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
