#include "ops/optim/muon.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using MuonKernel = DenseKernelTest;

TEST_F(MuonKernel, MatchesReferenceAndSkipsWithoutATrace) {
  constexpr ops::MuonStepSettings kSettings{.learning_rate = 0.1, .weight_decay = 0.2};
  const Tensor weights = random({4104});
  const Tensor master = to_fp32(weights);
  const Tensor mean = at::randn_like(master);
  const Tensor expected_master = master.clone();
  const Tensor expected_mean = mean.clone();
  for (const double factor : {0.5, 0.0, 1.0}) {
    const Tensor gradient = factor == 0 ? at::full_like(master, NAN) : at::randn_like(master);
    const Tensor expected_direction = gradient.clone();
    const Tensor scale = at::scalar_tensor(factor, device);
    const Tensor before = at::cat({master, mean});
    ops::muon_momentum(*fused, 0.9, gradient, scale, mean);
    ops::muon_step(*fused, kSettings, gradient, scale, master, weights);
    ops::muon_momentum(*reference, 0.9, expected_direction, scale, expected_mean);
    ops::muon_step(*reference, kSettings, expected_direction, scale, expected_master, at::empty_like(master));
    EXPECT_LT(relative_error(gradient, expected_direction), 1e-6);
    EXPECT_LT(relative_error(mean, expected_mean), 1e-6);
    EXPECT_LT(relative_error(master, expected_master), 1e-6);
    EXPECT_TRUE(weights.equal(master.to(at::kBFloat16)));
    EXPECT_EQ(before.equal(at::cat({master, mean})), factor == 0);
  }
}

}  // namespace
}  // namespace blockdraft::testing
