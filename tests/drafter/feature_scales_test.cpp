#include "drafter/feature_scales.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace blockdraft::testing {
namespace {

TEST(FeatureScales, BringEachChannelToTheTypicalSizeAndLeaveUnknownOnesAlone) {
  const Tensor sizes = at::tensor({1.0F, 4.0F, 16.0F, 0.0F, INFINITY, NAN, 0x1p-20F, 0x1p24F});
  EXPECT_EQ(FeatureScales::equalising(sizes.square()).exponents(), (std::vector{2, 0, -2, 0, 0, 0, 10, -10}));
  EXPECT_EQ(FeatureScales::equalising(at::zeros({2})).exponents(), (std::vector{0, 0}));
}

TEST(FeatureScales, FoldIntoFcWithoutRounding) {
  const DrafterConfig config{
      .hidden = 4, .mlp_width = 4, .heads = 1, .kv_heads = 1, .head_size = 4, .taps = {0}, .layers = {{}}};
  const Buckets weights = allocate_buckets(config, at::kBFloat16);
  initialize_weights(config, weights, 0);
  const Tensor fc = view_weights(config, weights).fc;
  const Tensor in_training = fc.clone();
  const FeatureScales scales({-7, 0, 3, 10});
  const Tensor features = at::randn({5, 4}, at::kBFloat16);

  scales.fold_into(config, weights);
  EXPECT_TRUE(at::linear(features, fc).equal(at::linear(features * scales.multipliers(4, fc.options()), in_training)));
  scales.unfold_from(config, weights);
  EXPECT_TRUE(fc.equal(in_training));
  EXPECT_TRUE(scales.multipliers(6, at::kFloat).slice(0, 4).equal(at::ones({2})));
}

}  // namespace
}  // namespace blockdraft::testing
