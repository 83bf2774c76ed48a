// What the tests of the dense ops share.
#pragma once

#include <ATen/ATen.h>

#include "ops/gradient.h"
#include "support/backends.h"

namespace blockdraft::testing {

/// An e4m3 rounding is 2.7% in the mean square, and a GEMM has two rounded operands.
constexpr double kFp8Tolerance = 5e-2;

/// In fp32; undefined stays undefined.
inline at::Tensor to_fp32(const at::Tensor& tensor) { return tensor.defined() ? tensor.to(at::kFloat) : tensor; }

/// The largest relative error of any row, so that one wrong tile shows.
inline double worst_row_error(const at::Tensor& actual, const at::Tensor& expected) {
  return ((actual - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>();
}

/// The first is the last token, and every fourth row has none.
inline at::Tensor random_labels(int64_t rows, int64_t vocabulary, at::Device device) {
  const at::Tensor labels = at::randint(vocabulary, {rows}, at::device(device).dtype(at::kInt));
  labels.slice(0, 1, rows, 4).fill_(-1);
  labels[0] = vocabulary - 1;
  return labels;
}

inline at::Tensor leaf(at::IntArrayRef shape) { return at::randn(shape).requires_grad_(); }

/// Poisoned, since the first contribution must overwrite it.
inline ops::Gradient fresh_gradient(const at::Tensor& weight) {
  return {at::full(weight.sizes(), NAN, weight.options().dtype(at::kFloat))};
}

class DenseKernelTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    at::manual_seed(0);
  }

  at::Tensor random(at::IntArrayRef shape, double deviation = 1) const {
    return at::randn(shape, device).mul_(deviation).to(at::kBFloat16);
  }

  /// Small whole numbers, whose logits bf16 holds exactly and which often tie.
  at::Tensor whole(at::IntArrayRef shape, int limit) const {
    return at::randint(-limit, limit + 1, shape, device).to(at::kBFloat16);
  }

  template <class Case>
  static std::vector<Case> cases(std::vector<Case> small, const std::vector<Case>& large) {
    if (!small_shapes_only()) small.insert(small.end(), large.begin(), large.end());
    return small;
  }

  bool computes_fp8() const { return device.is_cpu() || fused->info().capability >= 89; }

  void TearDown() override {
    if (!fused) return;
    for (const auto& [op, path] : fused->paths()) EXPECT_FALSE(path.starts_with("plain")) << op << " took " << path;
  }
};

class HopperKernelTest : public DenseKernelTest {
 protected:
  void SetUp() override {
    DenseKernelTest::SetUp();
    if (!IsSkipped() && !fused->may_use_hopper()) GTEST_SKIP() << "needs Hopper";
  }
};

}  // namespace blockdraft::testing
