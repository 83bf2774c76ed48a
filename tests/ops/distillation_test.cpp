#include "ops/distillation.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

class DistillationKernel : public DenseKernelTest {};

TEST_F(DistillationKernel, MatchesItsTwin) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kTokens = 5;
  constexpr int64_t kWidth = 16;
  const auto ints = at::device(device).dtype(at::kInt);
  // Eighths, whose logits bf16 holds exactly.
  const auto exact = [&](at::IntArrayRef shape, double unit) { return at::randint(-2, 3, shape, device) * unit; };
  for (const int64_t vocabulary : {5, 203, 4104, 17000}) {
    for (const ops::LossMix& mix : {ops::LossMix{.ce = 0, .kl = 1}, {.ce = 0, .tv = 1}, {0.25, 0.5, 0.75, 1}}) {
      const Tensor hidden = exact({kRows, kWidth}, 1);
      const Tensor weight = exact({vocabulary, kWidth}, 0.125);
      const Tensor taught = exact({kTokens, 3 * kWidth}, 2);
      const Tensor positions =
          at::randint(kTokens, {kRows}, ints).index_fill(0, at::tensor({int64_t{2}}).to(device), 99);
      const Tensor labels = at::randint(vocabulary, {kRows}, ints).masked_fill(positions == 99, -1);
      const auto run = [&](const ops::Backend& backend) {
        const ops::Teacher teacher{taught.to(backend.dtype()).slice(1, 2 * kWidth), positions};
        return ops::distil(backend, hidden.to(backend.dtype()), {weight.to(backend.dtype())}, labels, teacher, mix, 4);
      };
      const ops::Distilled actual = run(*fused);
      const ops::Distilled expected = run(*twin);
      EXPECT_LT(relative_error(actual.loss, expected.loss), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(actual.cross_entropy, expected.cross_entropy), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(actual.overlap, expected.overlap), kFp32Tolerance) << vocabulary;
      EXPECT_LT(relative_error(actual.grad_hidden, expected.grad_hidden), kBf16Tolerance) << vocabulary;
      EXPECT_TRUE(actual.best.equal(expected.best)) << vocabulary;
    }
  }
}

TEST_F(DistillationKernel, GivesCrossEntropyWithoutATeacher) {
  const Tensor hidden = at::randint(-2, 3, {6, 16}, device);
  const Tensor weight = at::randint(-2, 3, {4104, 16}, device) * 0.125;
  const Tensor labels = at::randint(4104, {6}, at::device(device).dtype(at::kInt));
  const ops::Linear head{weight.to(fused->dtype())};
  const Tensor logits = ops::logits_of(*fused, hidden.to(fused->dtype()), head);
  const ops::Distilled actual = ops::Distilled::empty_for(hidden);
  ops::distil_logits(*fused, logits, head, labels, {}, {}, actual);
  const ops::HeadLoss expected = ops::head_loss(*twin, hidden, ops::Linear{weight}, labels, 6);
  EXPECT_LT(relative_error(actual.loss, expected.loss), kFp32Tolerance);
  EXPECT_LT(relative_error(logits.to(at::kFloat).mm(weight), expected.grad_hidden), kBf16Tolerance);
}

}  // namespace
}  // namespace blockdraft::testing
