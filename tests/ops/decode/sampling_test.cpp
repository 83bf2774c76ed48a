#include "ops/decode/sampling.h"

#include "support/backends.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

/// How often each token is drawn, over many positions of one sequence.
Tensor frequencies(const Tensor& logits, const ops::Sampling& sampling) {
  constexpr int64_t kDraws = 20000;
  const Tensor tokens = ops::sample(*cpu_fp32(), logits.expand({kDraws, -1}), sampling,
                                    at::tensor({sampling.key_for(7)}, at::kLong), at::arange(kDraws, at::kInt));
  return tokens.bincount({}, logits.size(0)) / kDraws;
}

TEST(Sampling, DrawsFollowTheLimitedAndRenormalisedSoftmax) {
  const Tensor shares = at::tensor({0.05F, 0.4F, 0.1F, 0.25F, 0.2F});
  const std::vector<std::pair<ops::Sampling, Tensor>> expectations{
      {{.temperature = 1}, shares},
      {{.temperature = 0.5}, shares.square()},
      {{.temperature = 1, .top_k = 2}, shares * (shares > 0.22)},
      {{.temperature = 1, .top_p = 0.7}, shares * (shares > 0.15)},
      {{.temperature = 1, .top_k = 3, .top_p = 0.7}, shares * (shares > 0.22)}};
  for (const auto& [sampling, weights] : expectations) {
    const Tensor found = frequencies(shares.log(), sampling);
    EXPECT_LT((found - weights / weights.sum()).abs().max().item<double>(), 0.014) << found;  // four deviations
    EXPECT_TRUE((found == 0).equal(weights == 0));
  }
}

TEST(Sampling, GreedyTakesTheLowestOfEqualsAndNeverNaN) {
  const Tensor logits = at::tensor({NAN, 3.0F, 1.0F, 3.0F}).unsqueeze(0);
  EXPECT_EQ(ops::greedy(*cpu_fp32(), logits).item<int>(), 1);
}

class SamplingKernel : public KernelTest {
 protected:
  /// Rows that are not aligned, with many ties.
  std::vector<Tensor> some_logits() const {
    at::manual_seed(3);
    const auto options = fused->tensor_options();
    std::vector<Tensor> all{3 * at::randn({2, 9003}, options), at::randint(-2, 2, {2, 2048}, options),
                            at::randn({2, 5}, options)};
    if (!small_shapes_only()) all.push_back(3 * at::randn({4, 248320}, options));
    return all;
  }
};

TEST_F(SamplingKernel, ChoosesTheTokensOfTheReference) {
  const Tensor keys = at::tensor({11, -5}, at::kLong).to(device);
  for (const Tensor& logits : some_logits()) {
    const Tensor positions = at::arange(logits.size(0), at::kInt).to(device);
    for (const ops::Sampling& sampling : std::vector<ops::Sampling>{{}, {1}, {0.7, 20}, {1.5, 0, 0.3}, {0.6, 3, 0.9}}) {
      EXPECT_TRUE(ops::sample(*fused, logits, sampling, keys, positions)
                      .equal(ops::sample(*reference, logits, sampling, keys, positions)))
          << logits.sizes() << ", temperature " << sampling.temperature;
    }
  }
}

TEST_F(SamplingKernel, FindsTheLikeliestTokensOfTheReference) {
  for (const Tensor& logits : some_logits()) {
    for (const int64_t wanted : {1, 63, 1024}) {
      const int64_t count = std::min(wanted, logits.size(1));
      const ops::Candidates found = ops::likeliest(*fused, logits, count);
      const ops::Candidates expected = ops::likeliest(*reference, logits, count);
      EXPECT_TRUE(found.tokens.equal(expected.tokens)) << count << " of " << logits.sizes();
      EXPECT_LT(relative_error(found.log_probs, expected.log_probs), kFp32Tolerance);
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
