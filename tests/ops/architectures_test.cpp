#include "ops/architectures.h"

#include "support/backends.h"

namespace blockdraft::testing {
namespace {

std::string refusal_of(int capability, const std::vector<int>& built) {
  return refusal([&] { ops::require_kernels_for({.name = "Test GPU", .capability = capability}, built); });
}

TEST(Architectures, AcceptLaterGpusOfTheSameGeneration) {
  for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121}) {
    EXPECT_EQ(refusal_of(capability, {80, 90, 100, 120}), "") << capability;
  }
}

TEST(Architectures, NameTheGpuThatTheBuildLacks) {
  EXPECT_EQ(refusal_of(86, {89, 90}),
            "Test GPU is sm_86, but this build has kernels only for sm_89, sm_90. "
            "Install blockdraft again with CUDAARCHS=86 set.");
  EXPECT_TRUE(refusal_of(120, {80, 90, 100}).ends_with("CUDAARCHS=120 set."));
}

TEST(Architectures, RefuseGpusWithoutBf16TensorCores) {
  EXPECT_TRUE(refusal_of(75, {80}).starts_with("Test GPU is sm_75, and the kernels need sm_80"));
}

TEST(Architectures, RefuseFp8FromMachineCodeThatHasNone) {
  const auto fp8_refusal = [](int capability, const std::vector<int>& built) {
    return refusal([&] { ops::require_fp8_kernels_for({.name = "Test GPU", .capability = capability}, built); });
  };
  EXPECT_TRUE(fp8_refusal(89, {80, 90}).ends_with("CUDAARCHS=89 set."));
  EXPECT_EQ(fp8_refusal(89, {80, 89}), "");
  EXPECT_EQ(fp8_refusal(90, {90}), "");
}

TEST(Architectures, AreListedWhenThereAreKernels) { EXPECT_EQ(ops::built_architectures().empty(), !ops::kHasKernels); }

}  // namespace
}  // namespace blockdraft::testing
