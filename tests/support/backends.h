// Backends and tolerances that tests share.
#pragma once

#include <c10/util/env.h>
#include <gtest/gtest.h>

#include "base/error.h"
#include "ops/gemm/quantise.h"
#include "ops/launch.h"

namespace blockdraft::testing {

/// Relative errors. A bf16 rounding is at most 2^-8, and an op rounds a few times; fp32 sums of thousands of terms
/// stay far inside 1e-4.
constexpr double kBf16Tolerance = 1e-2;
constexpr double kFp32Tolerance = 1e-4;

/// |actual - expected| / |expected| in fp64; NaN fails every bound.
inline double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  TORCH_CHECK(actual.sizes() == expected.sizes(), "Shapes differ: ", actual.sizes(), " and ", expected.sizes());
  const at::Tensor reference = expected.cpu().to(at::kDouble);
  const auto error = (actual.cpu().to(at::kDouble) - reference).norm().item<double>();
  return error == 0 ? 0 : error / reference.norm().item<double>();
}

inline bool same_codes_and_scales(const ops::Operand& actual, const ops::Operand& expected) {
  return actual.scaling == expected.scaling && actual.scales.equal(expected.scales) &&
         actual.values.view(at::kByte).equal(expected.values.view(at::kByte));
}

inline ops::SharedBackend make_backend(at::Device device, ops::Precision precision,
                                       ops::Kernels kernels = ops::Kernels::kAuto) {
  return std::make_shared<ops::Backend>(device, ops::BackendOptions{precision, kernels});
}

inline ops::SharedBackend cpu_fp32() { return make_backend(at::kCPU, ops::Precision::kFp32); }

inline bool kernels_are_emulated() {
  if constexpr (ops::kHasKernels) return kernels::emulated();
  return false;
}

/// Large shapes are too slow for the emulator, and for compute-sanitizer's racecheck.
inline bool small_shapes_only() { return kernels_are_emulated() || c10::utils::has_env("BLOCKDRAFT_SMALL_SHAPES"); }

/// Compares kernels with their reference implementations, on the GPU or in the emulator. Name such suites `...Kernel`,
/// since the emulator runs only those.
class KernelTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!kernels_are_emulated() && gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    device = parse_device(kernels_are_emulated() ? "cpu" : "cuda:0");
    fused = make_backend(device, ops::Precision::kBf16);
    portable = make_backend(device, ops::Precision::kBf16, ops::Kernels::kPortable);
    reference = make_backend(device, ops::Precision::kFp32, ops::Kernels::kReference);
  }

  at::Device device = at::kCPU;
  ops::SharedBackend fused;
  ops::SharedBackend portable;
  ops::SharedBackend reference;  // give it the same inputs, converted to fp32
};

/// The message of the UserError that `action` throws, or "" if it throws none.
template <class Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const UserError& error) {
    return error.what();
  }
  return "";
}

}  // namespace blockdraft::testing
