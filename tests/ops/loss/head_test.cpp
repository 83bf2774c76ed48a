#include "ops/loss/head.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

TEST(Head, MatchesAutograd) {
  const Tensor hidden = leaf({11, 6});
  const Tensor weight = at::randn({37, 6});
  const Tensor labels = random_labels(11, 37, at::kCPU);
  const Tensor logits = at::linear(hidden, weight);
  const Tensor loss = at::cross_entropy_loss(logits, labels.to(at::kLong), {}, at::Reduction::None, -1);
  loss.sum().backward();

  const ops::HeadLoss result = ops::head_loss(*cpu_fp32(), hidden.detach(), ops::Linear{weight}, labels);
  const Tensor best = logits.argmax(1).to(at::kInt);
  EXPECT_LT(relative_error(result.loss, loss), kFp32Tolerance);
  EXPECT_LT(relative_error(result.grad_hidden, hidden.grad()), kFp32Tolerance);
  EXPECT_TRUE(result.best.equal(best * labels.ge(0)));
  EXPECT_TRUE(ops::head_argmax(*cpu_fp32(), hidden.detach(), ops::Linear{weight}, 4).equal(best));
}

class HeadKernel : public DenseKernelTest {};

TEST_F(HeadKernel, MatchesReference) {
  using Case = std::array<int64_t, 4>;
  // The larger limits give losses far past the point at which the kernel moves the offset of its exponentials.
  for (const auto& [rows, vocabulary, width, limit] :
       cases<Case>({{1, 5, 8, 1}, {9, 1003, 24, 1}, {5, 20011, 16, 1}, {5, 20011, 16, 12}},
                   {{130, 248320, 64, 1}, {64, 151936, 16, 12}})) {
    SCOPED_TRACE(concat(rows, " x ", vocabulary, " x ", width, " up to ", limit));
    const Tensor hidden = whole({rows, width}, limit);
    const ops::Linear head{whole({vocabulary, width}, 1)};
    const ops::Linear fp32_head{to_fp32(head.weight)};
    const Tensor labels = random_labels(rows, vocabulary, device);
    const ops::HeadLoss expected = ops::head_loss(*reference, to_fp32(hidden), fp32_head, labels);
    const ops::HeadLoss result = ops::head_loss(*fused, hidden, head, labels);
    EXPECT_LT(relative_error(result.loss, expected.loss), kFp32Tolerance);
    EXPECT_LT(relative_error(result.grad_hidden, expected.grad_hidden), kBf16Tolerance);
    EXPECT_TRUE(result.best.equal(expected.best));
    EXPECT_TRUE(ops::head_argmax(*fused, hidden, head, 4)
                    .equal(ops::head_argmax(*reference, to_fp32(hidden), fp32_head, rows)));
  }
}

TEST_F(HeadKernel, Fp8StaysCloseDespiteALargeMeanRow) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  using Case = std::array<int64_t, 3>;
  for (const auto& [rows, vocabulary, width] : cases<Case>({{9, 1008, 32}}, {{130, 151936, 256}})) {
    const Tensor hidden = random({rows, width}, 2 / std::sqrt(width));
    const ops::Linear head{random({vocabulary, width}) + random({width}, 8)};
    const Tensor labels = random_labels(rows, vocabulary, device);
    const ops::HeadLoss expected =
        ops::head_loss(*reference, to_fp32(hidden), ops::Linear{to_fp32(head.weight)}, labels);
    for (const ops::Kernels kernels : {ops::Kernels::kAuto, ops::Kernels::kPortable, ops::Kernels::kReference}) {
      SCOPED_TRACE(concat(rows, " x ", vocabulary, ", kernels ", static_cast<int>(kernels)));
      const auto backend = make_backend(device, ops::Precision::kFp8, kernels);
      const ops::Head quantised = ops::Head::for_training(*backend, head);
      ASSERT_TRUE(quantised.in_fp8());
      const ops::HeadLoss result = ops::head_loss(*backend, hidden, quantised, labels);
      EXPECT_LT(relative_error(result.loss, expected.loss), kFp8Tolerance);
      EXPECT_LT(relative_error(result.grad_hidden, expected.grad_hidden), kFp8Tolerance);
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
