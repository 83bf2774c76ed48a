#include "ops/loss/distillation.h"

#include "ops/dense_support.h"
#include "ops/loss/head.h"
#include "ops/loss/logits.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

class DistillationKernel : public DenseKernelTest {};

Tensor as_logits(const ops::Backend& backend, const Tensor& values) {
  return ops::allocate_logits(values.to(backend.dtype()), values.size(1)).copy_(values);
}

TEST_F(DistillationKernel, MatchesItsReference) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kPositions = 5;
  const auto ints = at::device(device).dtype(at::kInt);
  for (const int64_t vocabulary : {5, 203, 4104, 17000}) {
    for (const ops::LossMix& mix :
         {ops::LossMix{.ce = 0, .kl = 1}, {0.25, 0.5}, {.ce = 0, .tv = 1}, {.ce = 0, .lk = 1}, {0.25, 0.5, 0.75, 1}}) {
      const Tensor student = random({kRows, vocabulary});
      const Tensor teacher = random({kPositions, vocabulary}, 2);
      const Tensor rows = at::randint(kPositions, {kRows}, ints);
      const Tensor labels = at::randint(vocabulary, {kRows}, ints).masked_fill(at::arange(kRows, ints) == 2, -1);
      const auto run = [&](const ops::Backend& backend) {
        const Tensor logits = as_logits(backend, student);
        return std::pair(ops::distil(backend, logits, labels, {as_logits(backend, teacher), rows}, mix), logits);
      };
      const auto [actual, gradient] = run(*fused);
      const auto [expected, expected_gradient] = run(*reference);
      EXPECT_LT(relative_error(actual.loss, expected.loss), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(actual.cross_entropy, expected.cross_entropy), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(actual.overlap, expected.overlap), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(gradient, expected_gradient), kBf16Tolerance) << vocabulary;
      EXPECT_TRUE(actual.best.equal(expected.best)) << vocabulary;
    }
  }
}

TEST_F(DistillationKernel, GivesCrossEntropyWithoutATeacher) {
  const Tensor hidden = at::randint(-2, 3, {6, 16}, device);
  const Tensor weight = at::randint(-2, 3, {4104, 16}, device) * 0.125;  // so bf16 holds the logits exactly
  const Tensor labels = at::randint(4104, {6}, at::device(device).dtype(at::kInt));
  const Tensor logits = as_logits(*fused, hidden.mm(weight.t()));
  const ops::Distilled actual = ops::distil(*fused, logits, labels, {}, {});
  const ops::HeadLoss expected = ops::head_loss(*reference, hidden, ops::Linear{weight}, labels);
  EXPECT_LT(relative_error(actual.loss, expected.loss), kFp32Tolerance);
  EXPECT_LT(relative_error(logits.to(at::kFloat).mm(weight), expected.grad_hidden), kBf16Tolerance);
}

}  // namespace
}  // namespace blockdraft::testing
