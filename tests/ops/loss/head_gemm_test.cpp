// The head's GEMM with the softmax in its epilogue.
#include "base/graph.h"
#include "ops/dense_support.h"
#include "ops/loss/head.h"
#include "ops/loss/logits.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using ops::Fuse;
using Case = std::array<int64_t, 3>;  // rows, vocabulary, width

constexpr int64_t kSamples = 128;

class HeadGemmKernel : public HopperKernelTest {
 protected:
  /// Runs `rows` copies of one row that has these logits, which the head's first column holds. Its other columns are
  /// `features`, [vocabulary, 31]. Returns their gradient in each row, and autograd's in fp64.
  std::pair<Tensor, Tensor> gradients_for(const Tensor& logits, const Tensor& features, int64_t label,
                                          int64_t rows) const {
    const Tensor weight = at::cat({logits.unsqueeze(1), features}, 1).to(at::kBFloat16);
    const Tensor hidden = at::eye(1, 32, weight.options());
    const Tensor labels = at::full({rows}, label, at::device(device).dtype(at::kInt));
    const Tensor exact = hidden.to(at::kDouble).requires_grad_();
    at::cross_entropy_loss(at::linear(exact, weight.to(at::kDouble)), labels.narrow(0, 0, 1).to(at::kLong)).backward();
    const ops::Head head = ops::Head::for_training(*fused, {weight}, kSamples);
    const ops::HeadLoss result =
        ops::head_loss(*fused, hidden.repeat({rows, 1}), head, labels, 0, {}, Fuse::kIfPossible);
    EXPECT_TRUE(fused->paths().contains("head_gemm"));
    return {to_fp32(result.grad_hidden.narrow(1, 1, 31)), exact.grad().narrow(1, 1, 31)};
  }
};

TEST_F(HeadGemmKernel, MatchesTorch) {
  // One partial tile, more tiles than the emulator has blocks, more steps than stages, and more tiles than a warp owns.
  for (const auto& [rows, vocabulary, width] :
       cases<Case>({{1, 16, 8}, {131, 776, 72}, {9, 520, 656}, {3, 16904, 8}},
                   {{1100, 248320, 576}, {4999, 49152, 2048}, {300, 262144, 64}})) {
    SCOPED_TRACE(concat(rows, " x ", vocabulary, " x ", width));
    const Tensor hidden = whole({rows, width}, 1);
    const ops::Head head = ops::Head::for_training(*fused, {whole({vocabulary, width}, 1)}, 8);
    const Tensor labels = random_labels(rows, vocabulary, device);
    const Tensor logits = ops::allocate_logits(hidden, vocabulary).fill_(NAN);
    const ops::HeadLoss result = ops::head_loss(*fused, hidden, head, labels, 16, logits, Fuse::kIfPossible);
    ASSERT_TRUE(fused->paths().contains("head_gemm"));

    const Tensor expected = at::linear(to_fp32(hidden), to_fp32(head.weight));
    const Tensor loss = at::cross_entropy_loss(expected, labels.to(at::kLong), {}, at::Reduction::None, -1);
    const ops::CandidateLogits candidates = ops::top_candidates(*reference, expected, 16, labels);
    EXPECT_TRUE(logits.equal(expected.to(at::kBFloat16)));
    EXPECT_TRUE(result.loss.allclose(loss, 1e-5, 1e-4));
    EXPECT_TRUE(result.best.equal(expected.argmax(1).to(at::kInt) * labels.ge(0)));
    EXPECT_TRUE(result.candidates.tokens.equal(candidates.tokens) && result.candidates.logits.equal(candidates.logits));
    EXPECT_TRUE(result.grad_hidden.any(1).ge(labels.ge(0) & loss.gt(0)).all().item<bool>());
    EXPECT_FALSE(result.grad_hidden.any(1).logical_and(labels.lt(0)).any().item<bool>());
  }
}

TEST_F(HeadGemmKernel, ScalesFp8) {
  const auto backend = make_backend(device, ops::Precision::kFp8);
  for (const auto& [rows, vocabulary, width] :
       cases<Case>({{17, 16, 16}, {131, 784, 656}, {3, 17424, 16}}, {{1100, 151936, 4096}, {4999, 49152, 5120}})) {
    SCOPED_TRACE(concat(rows, " x ", vocabulary, " x ", width));
    // Rows of either operand differ in size, so that a wrong scale shows.
    const auto uneven = [&](int64_t count, double deviation) {
      return random({count, width}, deviation).mul_(random({count, 1}, 0.5).exp());
    };
    const Tensor hidden = uneven(rows, 1);
    const ops::Head head = ops::Head::for_training(*backend, {uneven(vocabulary, 1 / std::sqrt(width))}, 8);
    const Tensor labels = random_labels(rows, vocabulary, device);
    const Tensor logits = ops::allocate_logits(hidden, vocabulary).fill_(NAN);
    const ops::HeadLoss result = ops::head_loss(*backend, hidden, head, labels, 0, logits, Fuse::kIfPossible);
    ASSERT_TRUE(head.in_fp8() && backend->paths().contains("head_gemm"));

    const Tensor expected = at::linear(ops::dequantise(ops::quantise(*backend, hidden)), ops::dequantise(head.rows));
    const Tensor loss = at::cross_entropy_loss(to_fp32(logits), labels.to(at::kLong), {}, at::Reduction::None, -1);
    EXPECT_LT(worst_row_error(logits, expected), 2 * kBf16Tolerance);
    EXPECT_TRUE(result.loss.allclose(loss, 1e-5, 1e-4));
  }
}

TEST_F(HeadGemmKernel, GivesAGradientThatAveragesToAutograds) {
  for (const int64_t vocabulary : cases<int64_t>({1000, 16904}, {248320})) {
    // The features are the bits of the token, so their gradient shows where in the row the samples fall.
    const Tensor tokens = at::arange(vocabulary, device).unsqueeze(1);
    const Tensor bits = tokens.bitwise_right_shift(at::arange(31, device)).bitwise_and(1);
    // A thread owns two tiles of 256 tokens, and the label may lie in either.
    for (const int64_t label : {int64_t{7}, int64_t{300}, vocabulary - 1}) {
      const auto [gradients, expected] = gradients_for(random({vocabulary}, 2), bits, label, 64);
      EXPECT_LT(relative_error(gradients, expected.expand_as(gradients)), 0.15) << vocabulary << ", " << label;
      EXPECT_LT(relative_error(gradients.mean(0, /*keepdim=*/true), expected), 0.025) << vocabulary << ", " << label;
    }
  }
}

TEST_F(HeadGemmKernel, KeepsTheGradientOfANearlyCertainLabel) {
  // The only other tokens with any probability lie in the label's tile and in the last. The tiles between have none.
  const Tensor logits = at::full({1288}, -200, device);
  logits[260] = 20;
  logits[261] = logits[1287] = 0;
  const auto [gradients, expected] = gradients_for(logits, random({1288, 31}), 260, 3);
  EXPECT_LT(relative_error(gradients, expected.expand_as(gradients)), kBf16Tolerance);
}

TEST_F(HeadGemmKernel, FindsCandidatesThatCrowdIntoTheFirstTiles) {
  // As in a real vocabulary, the logits fall with the token. So thousands exceed the first bound on the candidates.
  constexpr int64_t kVocabulary = 16904;
  const Tensor weight = random({kVocabulary, 8}, 0.2).sub_(at::arange(kVocabulary, device).unsqueeze(1).log1p());
  const Tensor labels = random_labels(8, kVocabulary, device);
  const ops::Head head = ops::Head::for_training(*fused, {weight}, 8);
  const ops::CandidateLogits found =
      ops::head_loss(*fused, at::eye(8, weight.options()), head, labels, 32, {}, Fuse::kIfPossible).candidates;
  ASSERT_TRUE(fused->paths().contains("head_gemm"));
  EXPECT_TRUE(found.tokens.equal(ops::top_candidates(*reference, to_fp32(weight.t()).contiguous(), 32, labels).tokens));
}

TEST_F(HeadGemmKernel, PassesNanOn) {
  const Tensor hidden = random({3, 16});
  const Tensor weight = random({520, 16});
  const Tensor labels = at::zeros({3}, at::device(device).dtype(at::kInt));
  const auto expect_nan_in = [&](const Tensor& rows) {
    const ops::Head head = ops::Head::for_training(*fused, {weight}, 8);
    const ops::HeadLoss result = ops::head_loss(*fused, hidden, head, labels, 4, {}, Fuse::kIfPossible);
    EXPECT_TRUE(result.loss.isnan().cpu().equal(rows) && result.grad_hidden.isnan().all(1).cpu().equal(rows));
    for (const Tensor& tokens : {result.best, result.candidates.tokens})
      EXPECT_TRUE(tokens.clamp(0, 519).equal(tokens));
  };
  hidden[2][5] = NAN;
  expect_nan_in(at::arange(3).eq(2));
  weight[300][0] = NAN;  // one logit of each row
  expect_nan_in(at::ones({3}, at::kBool));
  EXPECT_TRUE(fused->paths().contains("head_gemm"));
}

TEST_F(HeadGemmKernel, LeavesOtherHeadsToTwoKernels) {
  const auto expect_apart = [&](const ops::Backend& backend, int64_t vocabulary, int64_t samples, Fuse fuse) {
    const ops::Head head = ops::Head::for_training(backend, {random({vocabulary, 8})}, samples);
    ops::head_loss(backend, random({2, 8}), head, random_labels(2, vocabulary, device), 0, {}, fuse);
    EXPECT_FALSE(backend.paths().contains("head_gemm")) << vocabulary;
  };
  expect_apart(*portable, 64, 8, Fuse::kIfPossible);
  expect_apart(*fused, 64, 0, Fuse::kIfPossible);
  expect_apart(*fused, 67, 8, Fuse::kIfPossible);
  expect_apart(*fused, 262152, 8, Fuse::kIfPossible);
  expect_apart(*fused, 64, 8, Fuse::kIfFaster);
  expect_apart(*fused, 64, 8, Fuse::kNever);
}

TEST_F(HeadGemmKernel, IsChosenForRealHeadsAndRepeatsInAGraph) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU, and large shapes";
  const c10::StreamGuard guard(new_stream(device));
  for (const ops::Precision precision : {ops::Precision::kBf16, ops::Precision::kFp8}) {
    const auto backend = make_backend(device, precision);
    const ops::Head head = ops::Head::for_training(*backend, {random({151936, 1024}, 0.1)}, kSamples);
    const Tensor hidden = random({3584, 1024});
    const Tensor labels = random_labels(3584, 151936, device);
    ops::HeadLoss result;
    Graph graph([&](const Graph::Pause& /*pause*/) { result = ops::head_loss(*backend, hidden, head, labels, 16); });
    graph.run();
    graph.capture(new_graph_pool(device));
    hidden.copy_(random(hidden.sizes()));
    graph.run();
    EXPECT_TRUE(backend->paths().contains("head_gemm"));
    EXPECT_TRUE(result.grad_hidden.equal(ops::head_loss(*backend, hidden, head, labels, 16).grad_hidden));
    const ops::HeadLoss apart = ops::head_loss(*backend, hidden, head, labels, 16, {}, Fuse::kNever);
    EXPECT_LT(relative_error(result.loss, apart.loss), kBf16Tolerance);
  }
}

}  // namespace
}  // namespace blockdraft::testing
