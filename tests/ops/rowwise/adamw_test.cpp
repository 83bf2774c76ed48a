#include "ops/rowwise/adamw.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

constexpr ops::AdamWSettings kSettings{
    .learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.999, .eps = 1e-3, .weight_decay = 0.2};

ops::AdamWState start_from(const Tensor& weights) {
  return {weights.to(at::kFloat).clone(), at::zeros_like(weights, at::kFloat), at::zeros_like(weights, at::kFloat)};
}

TEST(AdamW, MatchesTorch) {
  const Tensor weights = at::randn({70000});
  const ops::AdamWState state = start_from(weights);
  const ops::AdamWState expected = start_from(weights);
  for (int count = 1; count <= 3; ++count) {
    const Tensor gradient = at::randn_like(weights);
    const Tensor step = at::scalar_tensor(count);
    ops::adamw_step(*cpu_fp32(), kSettings, gradient, at::scalar_tensor(0.25), step, state, weights);
    at::_fused_adamw_({expected.master}, {gradient * 0.25}, {expected.mean}, {expected.variance}, {}, {step},
                      kSettings.learning_rate, kSettings.beta1, kSettings.beta2, kSettings.weight_decay, kSettings.eps,
                      /*amsgrad=*/false, /*maximize=*/false);
    EXPECT_LT(relative_error(weights, expected.master), 1e-6);
  }
}

using AdamWKernel = DenseKernelTest;

TEST_F(AdamWKernel, MatchesReferenceAtAnySizeAndAlignment) {
  for (const auto& [size, offset] :
       cases<std::pair<int64_t, int64_t>>({{1, 0}, {4099, 0}, {1030, 1}}, {{5000003, 4}})) {
    SCOPED_TRACE(concat(size, " from ", offset));
    const Tensor weights = random({size + offset}).slice(0, offset);
    const Tensor expected_weights = to_fp32(weights);
    const ops::AdamWState state = start_from(weights);
    const ops::AdamWState expected = start_from(weights);
    int count = 0;
    for (const double factor : {0.5, 0.0, 1.0}) {
      const Tensor gradient = at::randn({size + offset}, device).slice(0, offset);
      const Tensor total = at::ones({}, device);
      ops::add_squared_norm(*fused, gradient, total);
      EXPECT_LT(relative_error(total, gradient.to(at::kDouble).square().sum() + 1), 1e-5);

      if (factor == 0) gradient.fill_(NAN);
      const Tensor scale = at::scalar_tensor(factor, device);
      const Tensor step = at::scalar_tensor(++count, device);
      ops::adamw_step(*fused, kSettings, gradient, scale, step, state, weights);
      ops::adamw_step(*reference, kSettings, gradient, scale, step, expected, expected_weights);
      EXPECT_LT(relative_error(state.master, expected.master), 1e-5);
      EXPECT_LT(relative_error(state.mean, expected.mean), 1e-5);
      EXPECT_LT(relative_error(state.variance, expected.variance), 1e-5);
      EXPECT_TRUE(weights.equal(state.master.to(at::kBFloat16)));
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
