#include "ops/loss/candidates.h"

#include "ops/dense_support.h"
#include "ops/loss/head.h"
#include "ops/loss/logits.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

void expect_equal(const ops::CandidateLogits& found, const ops::CandidateLogits& expected) {
  EXPECT_TRUE(found.tokens.equal(expected.tokens));
  EXPECT_TRUE(found.logits.equal(expected.logits));
}

TEST(Candidates, IncludeTheLabel) {
  const Tensor logits = at::tensor({1.F, 5.F, 3.F, 5.F, 0.F}).repeat({3, 1});
  expect_equal(ops::top_candidates(*cpu_fp32(), logits, 3, at::tensor({3, 4, -1})),
               {at::tensor({1, 3, 2, 1, 3, 4, -1, -1, -1}).view({3, 3}),
                at::tensor({5.F, 5.F, 3.F, 5.F, 5.F, 0.F, 0.F, 0.F, 0.F}).view({3, 3})});
}

using CandidatesKernel = DenseKernelTest;

TEST_F(CandidatesKernel, MatchReference) {
  using Case = std::array<int64_t, 2>;
  for (const auto& [vocabulary, count] :
       cases<Case>({{5, 5}, {100, 16}, {1003, 1}, {49152, 16}, {20011, 32}, {1003, 40}}, {{248320, 16}})) {
    SCOPED_TRACE(concat(count, " of ", vocabulary));
    const Tensor logits = ops::allocate_logits(random({7, 1}), vocabulary).copy_(random({7, vocabulary}));
    logits[1].zero_();
    logits[2].round_();
    logits[3].slice(0, 2).fill_(-INFINITY);
    // The likeliest tokens all belong to a few threads, and are more than the kernel can store at once.
    logits[4].add_((at::arange(vocabulary, device) % 256 < 8) * 20);
    const Tensor labels = at::randint(vocabulary, {7}, at::device(device).dtype(at::kInt));
    labels[0] = logits[0].argmax();
    labels[5] = -1;
    for (const Tensor& given : {labels, Tensor()}) {
      expect_equal(ops::top_candidates(*fused, logits, count, given),
                   ops::top_candidates(*reference, to_fp32(logits), count, given));
    }
  }
}

TEST_F(CandidatesKernel, AreTokensEvenIfTheLogitsAreNan) {
  const Tensor logits = random({3, 1000});
  logits[0].fill_(NAN);
  logits[1].fill_(-NAN);
  logits[2].slice(0, 0, 1000, 3).fill_(NAN);
  const Tensor tokens = ops::top_candidates(*fused, logits, 16).tokens;
  EXPECT_TRUE((tokens.ge(0) & tokens.lt(1000)).all().item<bool>());
}

TEST_F(CandidatesKernel, ComeWithTheCrossEntropy) {
  using Case = std::array<int64_t, 2>;
  for (const auto& [vocabulary, count] : cases<Case>({{1008, 16}, {20011, 3}, {1008, 40}}, {{248320, 16}})) {
    SCOPED_TRACE(concat(count, " of ", vocabulary));
    // Small whole numbers, whose logits bf16 holds exactly.
    const Tensor hidden = at::randint(-2, 3, {5, 32}, device).to(at::kBFloat16);
    const ops::Linear head{at::randint(-1, 2, {vocabulary, 32}, device).to(at::kBFloat16)};
    const Tensor labels = at::randint(vocabulary, {5}, at::device(device).dtype(at::kInt));
    labels[1] = -1;
    const ops::HeadLoss expected =
        ops::head_loss(*reference, to_fp32(hidden), ops::Linear{to_fp32(head.weight)}, labels, count);
    const ops::HeadLoss result = ops::head_loss(*fused, hidden, head, labels, count);
    expect_equal(result.candidates, expected.candidates);
    EXPECT_TRUE(result.best.equal(expected.best));
    EXPECT_LT(relative_error(result.loss, expected.loss), kFp32Tolerance);
    EXPECT_LT(relative_error(result.grad_hidden, expected.grad_hidden), kBf16Tolerance);

    if (!computes_fp8() || vocabulary % 16 != 0) continue;
    const auto fp8 = make_backend(device, ops::Precision::kFp8);
    const ops::HeadLoss rounded = ops::head_loss(*fp8, hidden, ops::Head::for_training(*fp8, head), labels, count);
    EXPECT_TRUE(rounded.candidates.tokens.select(1, 0).equal(rounded.best.where(labels.ge(0), -1)));
    EXPECT_TRUE(rounded.candidates.tokens.eq(labels.unsqueeze(1)).any(1).all().item<bool>());
    EXPECT_LT(relative_error(rounded.candidates.logits, expected.candidates.logits), kFp8Tolerance);
  }
}

}  // namespace
}  // namespace blockdraft::testing
