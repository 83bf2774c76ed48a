#include "train/plan/plan.h"

#include "support/backends.h"

namespace blockdraft::testing {
namespace {

TEST(Plan, ARefusalCountsTheDriversMemory) {
  constexpr int64_t kGibibyte = int64_t{1} << 30;
  Plan plan;
  plan.devices = {{.device = {at::kCUDA, 0},
                   .card = {.name = "H200", .free_bytes = 5 * kGibibyte / 2},
                   .peak_bytes = 2 * kGibibyte}};
  const std::string message = refusal([&] { plan.require_fit(); });
  EXPECT_NE(message.find("needs 3.0 GiB on cuda:0 (H200), which has 2.5 GiB free"), std::string::npos) << message;
}

}  // namespace
}  // namespace blockdraft::testing
