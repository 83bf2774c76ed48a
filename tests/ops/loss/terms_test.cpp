#include "ops/loss/terms.h"

#include "ops/dense_support.h"
#include "ops/loss/head.h"
#include "ops/loss/logits.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

class TermsKernel : public DenseKernelTest {
 protected:
  /// The same row many times, with NaN past its end.
  static Tensor repeated(const Tensor& row, int64_t rows) {
    const Tensor all = ops::allocate_logits(row.new_empty({rows, 1}), row.size(0));
    all.as_strided({rows, all.stride(0)}, all.strides()).fill_(NAN);
    return all.copy_(row);
  }

  /// [rows, vocabulary]: the factors that the terms stand for.
  static Tensor spread(const ops::Terms& terms, int64_t vocabulary) {
    return terms.factors.new_zeros({terms.tokens.size(0), vocabulary})
        .scatter_add_(1, terms.tokens.to(at::kLong), terms.factors);
  }
};

TEST_F(TermsKernel, KeepsLargeTermsWholeAndGivesTheOthersTheSpacing) {
  constexpr int64_t kCount = 32;
  for (const int64_t vocabulary : cases<int64_t>({3, 1003, 140001}, {248320})) {
    const Tensor row = (random({vocabulary}, 4).exp() * random({vocabulary}).sign()).to(at::kBFloat16);
    const Tensor exact = to_fp32(row);
    const Tensor spacing = exact.abs().sum() / kCount;
    for (const auto& backend : {fused, reference}) {
      const Tensor sampled = spread(ops::sample_terms(*backend, repeated(row, 3), kCount), vocabulary);
      const Tensor if_picked = exact.abs().maximum(spacing).copysign(exact);
      const Tensor picked = (sampled != 0) | (exact.abs() > spacing);
      EXPECT_LT(relative_error(sampled, if_picked * picked), kFp32Tolerance) << vocabulary;
    }
  }
}

TEST_F(TermsKernel, AveragesToTheFactors) {
  constexpr int64_t kVocabulary = 9001;
  constexpr int64_t kRows = 400;
  constexpr int64_t kCount = 8;
  const Tensor row = random({kVocabulary}) * (at::rand({kVocabulary}, device) < 0.01);
  const auto spacing = to_fp32(row).abs().sum().item<double>() / kCount;
  for (const auto& backend : {fused, reference}) {
    const Tensor mean = spread(ops::sample_terms(*backend, repeated(row, kRows), kCount), kVocabulary).mean(0);
    // The rows' shifts spread so evenly that each token's count is within a few of what is expected.
    EXPECT_LT((mean - row).abs().max().item<double>(), 4 * spacing / kRows);
  }
}

TEST_F(TermsKernel, GivesZerosForZerosAndPassesNanOn) {
  const Tensor factors = repeated(random({1003}, 0), 2);
  factors[1][500] = NAN;
  for (const auto& backend : {fused, reference}) {
    const Tensor sums = ops::sum_terms(*backend, ops::sample_terms(*backend, factors, 16), random({1003, 24}));
    EXPECT_TRUE(sums[0].eq(0).all().item<bool>());
    EXPECT_TRUE(sums[1].isnan().all().item<bool>());
  }
}

TEST_F(TermsKernel, SumsAsTheDenseProductDoes) {
  for (const auto& [count, width] : {std::pair(1, 8), {13, 1048}}) {
    const ops::Terms terms{at::randint(50, {5, count}, at::device(device).dtype(at::kInt)),
                           at::randn({5, count}, device).relu()};
    const Tensor weight = random({50, width});
    for (const auto& backend : {fused, reference}) {
      EXPECT_LT(relative_error(ops::sum_terms(*backend, terms, weight), spread(terms, 50).mm(to_fp32(weight))),
                kBf16Tolerance);
    }
  }
}

TEST_F(TermsKernel, GivesAHeadItsExactLossAndAGradientThatAveragesToAutograds) {
  constexpr int64_t kRows = 65;  // the last has no label
  for (const int64_t vocabulary : cases<int64_t>({1003, 9008}, {248320})) {
    const Tensor whole = at::randint(-1, 2, {vocabulary + 1, 32}, device).to(at::kBFloat16);
    const Tensor hidden = to_fp32(whole[vocabulary]).unsqueeze(0).requires_grad_();
    ops::Head head = ops::Linear{whole.narrow(0, 0, vocabulary)};
    head.samples = 128;
    const Tensor labels = at::full({kRows}, vocabulary - 2, at::device(device).dtype(at::kInt));
    labels[-1] = -1;
    const Tensor logits = at::linear(hidden, to_fp32(head.weight));
    const Tensor loss = at::cross_entropy_loss(logits, labels.narrow(0, 0, 1).to(at::kLong));
    loss.backward();

    const Tensor rows = whole[vocabulary].repeat({kRows, 1});
    const ops::HeadLoss exact = ops::head_loss(*fused, rows, ops::Linear{head.weight}, labels, 4);
    for (const auto& backend : {fused, reference}) {
      const ops::HeadLoss result = ops::head_loss(*backend, rows, head, labels, 4);
      const Tensor gradients = to_fp32(result.grad_hidden.slice(0, 0, -1));
      EXPECT_LT(relative_error(result.loss, loss * labels.ge(0)), kFp32Tolerance);
      EXPECT_TRUE(result.best.equal(exact.best) && result.candidates.tokens.equal(exact.candidates.tokens));
      EXPECT_LT(relative_error(gradients, hidden.grad().expand_as(gradients)), 0.15);
      EXPECT_LT(relative_error(gradients.mean(0, /*keepdim=*/true), hidden.grad()), 0.025);
      EXPECT_TRUE(result.grad_hidden[-1].eq(0).all().item<bool>());
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
