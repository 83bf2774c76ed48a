#include "ops/variants/selector.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

struct Results {
  ops::SelectorLoss rows;
  std::array<ops::Gradient, 3> gradients;
};

Results loss_of(const ops::Backend& backend, const ops::Selector& selector, const Tensor& head,
                const ops::SelectorRows& rows) {
  Results results{.gradients = {fresh_gradient(selector.predecessors), fresh_gradient(selector.successors),
                                fresh_gradient(selector.projection)}};
  auto& [predecessors, successors, projection] = results.gradients;
  results.rows = ops::selector_loss(backend, selector, head, rows, {predecessors, successors, projection});
  return results;
}

/// The second row has no label.
ops::SelectorRows random_rows(const ops::Backend& backend, const Tensor& hidden, const Tensor& head, int64_t count) {
  const auto tokens = [&] { return at::randint(head.size(0), {hidden.size(0)}, hidden.options().dtype(at::kInt)); };
  const Tensor labels = tokens();
  labels[1] = -1;
  return {.hidden = hidden,
          .previous = tokens(),
          .labels = labels,
          .weights = at::rand({hidden.size(0), 1}, hidden.device()) * labels.ge(0).unsqueeze(1),
          .candidates = ops::top_candidates(backend, at::linear(hidden, head), count, labels)};
}

ops::Selector in_fp32(const ops::Selector& selector) {
  return {to_fp32(selector.predecessors), to_fp32(selector.successors), to_fp32(selector.projection)};
}

TEST(Selector, MatchesAutograd) {
  const Tensor hidden = leaf({9, 6});
  const Tensor head = at::randn({11, 6});
  const std::array weights{leaf({11, 3}), leaf({11, 3}), leaf({3, 6})};
  const ops::SelectorRows rows = random_rows(*cpu_fp32(), hidden.detach(), head, 4);
  const Tensor tokens = rows.candidates.tokens.clamp_min(0).to(at::kLong);
  const Tensor context = weights[0].index_select(0, rows.previous) * at::linear(hidden, weights[2]);
  const Tensor scores = (at::linear(hidden, head) + at::linear(context, weights[1])).gather(1, tokens);
  const Tensor loss = -(scores.log_softmax(1) * tokens.eq(rows.labels.unsqueeze(1))).sum(1);
  loss.backward(rows.weights.squeeze(1));

  const Results results =
      loss_of(*cpu_fp32(), {weights[0].detach(), weights[1].detach(), weights[2].detach()}, head, rows);
  EXPECT_LT(relative_error(results.rows.loss, loss), kFp32Tolerance);
  EXPECT_LT(relative_error(results.rows.grad_hidden * rows.weights, hidden.grad()), kFp32Tolerance);
  for (size_t i = 0; i < weights.size(); ++i) {
    EXPECT_LT(relative_error(results.gradients[i].sum, weights[i].grad()), kFp32Tolerance) << i;
  }
}

using SelectorKernel = DenseKernelTest;

TEST_F(SelectorKernel, LossMatchesReference) {
  using Case = std::array<int64_t, 5>;
  for (const auto& [count, width, vocabulary, rank, candidates] :
       cases<Case>({{5, 8, 16, 8, 3}, {19, 1096, 64, 256, 16}, {4, 24, 40, 1032, 32}},
                   {{1920, 5120, 24832, 256, 16}, {333, 576, 49152, 256, 16}})) {
    SCOPED_TRACE(concat(count, " x ", width, ", rank ", rank, ", ", candidates, " candidates"));
    const Tensor head = random({vocabulary, width}, 1 / std::sqrt(width));
    const ops::Selector selector{random({vocabulary, rank}), random({vocabulary, rank}, 1 / std::sqrt(rank)),
                                 random({rank, width}, 1 / std::sqrt(width))};
    ops::SelectorRows rows = random_rows(*fused, random({count, width}), head, candidates);
    const Results results = loss_of(*fused, selector, head, rows);
    rows.hidden = to_fp32(rows.hidden);
    const Results expected = loss_of(*reference, in_fp32(selector), to_fp32(head), rows);
    EXPECT_LT(relative_error(results.rows.loss, expected.rows.loss), kBf16Tolerance);
    EXPECT_LT(relative_error(results.rows.grad_hidden, expected.rows.grad_hidden), kBf16Tolerance);
    for (size_t i = 0; i < results.gradients.size(); ++i) {
      EXPECT_LT(relative_error(results.gradients[i].sum, expected.gradients[i].sum), kBf16Tolerance) << i;
    }
  }
}

TEST_F(SelectorKernel, DraftsAsTheReferenceDoes) {
  using Case = std::array<int64_t, 5>;
  for (const auto& [blocks, drafts, vocabulary, rank, candidates] :
       cases<Case>({{1, 1, 16, 8, 3}, {2, 7, 203, 256, 16}, {2, 4, 64, 264, 32}}, {{33, 31, 49152, 256, 16}})) {
    SCOPED_TRACE(concat(blocks, " x ", drafts, " x ", vocabulary, ", rank ", rank));
    // Small whole numbers and sixteenths make the scores exact, so both sides follow the same path even through ties.
    const auto whole = [&](at::IntArrayRef shape) { return at::randint(-1, 2, shape, device).to(at::kBFloat16); };
    const ops::Selector selector{whole({vocabulary, rank}), whole({vocabulary, rank}) / 16, whole({rank, 16})};
    const Tensor hidden = whole({blocks * drafts, 16});
    const Tensor anchors = at::randint(vocabulary, {blocks}, at::device(device).dtype(at::kInt));
    const Tensor logits = random({blocks, drafts, vocabulary});
    const Tensor expected = to_fp32(logits);
    const Tensor before = logits.clone();
    ops::selector_draft(*reference, in_fp32(selector), to_fp32(hidden), anchors, candidates, expected);
    ops::selector_draft(*fused, selector, hidden, anchors, candidates, logits);
    // A logit is rounded at its own size, which can be far above that of the change.
    const Tensor rounded = to_fp32(expected.to(at::kBFloat16));
    EXPECT_LT(relative_error(to_fp32(logits) - before, rounded - before), kBf16Tolerance);
  }
}

}  // namespace
}  // namespace blockdraft::testing
