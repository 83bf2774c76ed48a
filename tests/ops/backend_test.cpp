// What a backend records of the implementations that ops take, and the parsing of its options.
#include "ops/backend.h"

#include <thread>

#include <ATen/ATen.h>

#include "ops/rowwise/swiglu.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

TEST(Backend, ParsesBothNamesOfTheReference) {
  EXPECT_EQ(ops::parse_kernels("reference"), ops::Kernels::kReference);
  EXPECT_EQ(ops::parse_kernels("twins"), ops::Kernels::kReference);
  EXPECT_EQ(refusal([] { ops::parse_kernels("fast"); }),
            "--kernels must be auto, portable or reference, not \"fast\".");
}

TEST(Backend, NamesTheFlagOfAnUnknownPrecision) {
  EXPECT_EQ(refusal([] { ops::parse_precision("int4", at::kCPU); }),
            "--precision must be fp32, bf16 or fp8, not \"int4\".");
  EXPECT_EQ(refusal([] { ops::parse_precision("int4", at::kCPU, "--target-precision"); }),
            "--target-precision must be fp32, bf16 or fp8, not \"int4\".");
}

TEST(Backend, RunsWorkOnTheCpuButCannotCaptureIt) {
  const ops::SharedBackend backend = cpu_fp32();
  int runs = 0;
  EXPECT_FALSE(backend->runs_capturable([&] { ++runs; }));
  EXPECT_EQ(runs, 1);
  EXPECT_FALSE(backend->runs_fused([&] { ops::swiglu(*backend, at::ones({2, 32})); }));
  EXPECT_EQ(backend->paths().at("swiglu"), "plain ATen");
}

class BackendKernel : public KernelTest {
 protected:
  void run_kernel() const { ops::swiglu(*fused, at::ones({2, 32}, fused->tensor_options())); }
  /// The kernel needs a width that is a multiple of 8.
  void run_reference() const { ops::swiglu(*fused, at::ones({2, 6}, fused->tensor_options())); }
};

TEST_F(BackendKernel, ReportsAnOpThatHasEverTakenItsReference) {
  run_kernel();
  EXPECT_EQ(fused->paths().at("swiglu"), "fused");
  EXPECT_EQ(fused->all_fused(), device.is_cuda());
  fused->note_path("swiglu", ops::OpPath::kCublasLt);
  EXPECT_EQ(fused->paths().at("swiglu"), "cuBLASLt");
  run_reference();
  run_kernel();
  fused->note_path("swiglu", ops::OpPath::kCublasLt);
  EXPECT_EQ(fused->paths().at("swiglu"), "plain ATen (no kernel for this shape)");
  EXPECT_FALSE(fused->all_fused());
}

TEST_F(BackendKernel, JudgesOnlyTheWorkThatItIsGiven) {
  EXPECT_FALSE(fused->runs_fused([&] {
    run_reference();
    EXPECT_TRUE(fused->runs_fused([&] { run_kernel(); }));
  }));
  EXPECT_FALSE(fused->runs_capturable([&] { run_reference(); }));
  EXPECT_EQ(fused->runs_capturable([&] { run_kernel(); }), device.is_cuda());
}

TEST_F(BackendKernel, IgnoresTheReferenceOpsOfOtherThreads) {
  bool other_was_fused = true;
  const auto work = [&] {
    run_kernel();
    std::thread([&] { other_was_fused = fused->runs_fused([&] { run_reference(); }); }).join();
    run_kernel();
  };
  EXPECT_TRUE(fused->runs_fused(work));
  EXPECT_FALSE(other_was_fused);
  EXPECT_EQ(fused->runs_capturable(work), device.is_cuda());
}

}  // namespace
}  // namespace blockdraft::testing
