#include "ops/decode/draft_tree.h"

#include "support/backends.h"
#include "support/trees.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using Prefix = std::vector<int32_t>;

/// The drafted tokens of each node of one tree, the root left out.
std::vector<Prefix> prefixes_of(const ops::Tree& tree, int64_t sequence) {
  const ops::Tree on_host{tree.tokens[sequence].cpu(), tree.depths[sequence].cpu(), tree.paths[sequence].cpu()};
  const auto paths = on_host.paths.accessor<int32_t, 2>();
  std::vector<Prefix> prefixes(tree.width() - 1);
  for (int64_t node = 1; node < tree.width(); ++node) {
    for (int depth = 1; depth <= on_host.depths.accessor<int32_t, 1>()[node]; ++depth) {
      prefixes[node - 1].push_back(on_host.tokens.accessor<int32_t, 1>()[paths[node][depth]]);
    }
  }
  return prefixes;
}

/// Scores every prefix there is.
std::vector<Prefix> best_by_brute_force(const Tensor& logits, int64_t budget) {
  const Tensor log_softmax = logits.log_softmax(1, at::kDouble);
  const auto log_probs = log_softmax.accessor<double, 2>();
  std::vector<std::pair<double, Prefix>> all{{0, {}}};
  for (size_t parent = 0; std::ssize(all[parent].second) < logits.size(0); ++parent) {
    for (int32_t token = 0; token < logits.size(1); ++token) {
      auto [cost, prefix] = all[parent];
      cost -= log_probs[std::ssize(prefix)][token];
      prefix.push_back(token);
      all.emplace_back(cost, prefix);
    }
  }
  std::ranges::sort(all);
  std::vector<Prefix> best;
  for (int64_t i = 1; i <= budget && i < std::ssize(all); ++i) best.push_back(all[i].second);
  return best;
}

TEST(DraftTree, EqualsABruteForceSearch) {
  at::manual_seed(4);
  for (const int64_t levels : {1, 2, 4}) {
    for (const int64_t budget : {1, 2, 7, 63, 1024}) {
      const Tensor logits = 2 * at::randn({2, levels, 5});
      const ops::Tree tree = ops::grow_tree(*cpu_fp32(), at::tensor({3, 1}, at::kInt), logits.flatten(0, 1), budget);
      for (const int64_t i : {0, 1}) EXPECT_EQ(prefixes_of(tree, i), best_by_brute_force(logits[i], budget));
    }
  }
}

TEST(DraftTree, TiesGoToTheLexicographicallySmallerRanks) {
  const Tensor logits = at::tensor({0.0F, 0.0F}).repeat({3, 1});
  const ops::Tree tree = ops::grow_tree(*cpu_fp32(), at::tensor({0}, at::kInt), logits, 14);
  EXPECT_EQ(prefixes_of(tree, 0), best_by_brute_force(logits, 14));
}

TEST(DraftTree, TheWalkDescendsWhileAChildHoldsTheChoice) {
  ops::Tree tree = ops::chain(1, 4, at::kCPU);
  tree.tokens.copy_(at::tensor({9, 5, 6, 7}));
  const ops::Walk walk = ops::walk_tree(*cpu_fp32(), tree, at::tensor({5, 8, 7, 1}, at::kInt));
  EXPECT_EQ(walk.counts.item<int>(), 2);
  EXPECT_EQ(walk.last.item<int>(), 8);
  EXPECT_TRUE(walk.emitted[0].narrow(0, 0, 3).equal(at::tensor({5, 8, -1}, at::kInt)));
}

using DraftTreeKernel = KernelTest;

TEST_F(DraftTreeKernel, GrowsAndWalksAsTheReferenceDoes) {
  at::manual_seed(5);
  const Tensor anchors = at::tensor({3, 1}, at::kInt).to(device);
  for (const auto& [levels, vocabulary, budget] : {std::tuple(7, 300, 63), {31, 2, 200}, {1, 5, 9}, {3, 40, 1024}}) {
    const Tensor logits = 4 * at::randn({2 * levels, vocabulary}, fused->tensor_options());
    const ops::Tree tree = ops::grow_tree(*fused, anchors, logits, budget);
    // Rounding may swap nodes whose scores tie, so both trees grow from the same candidates.
    const ops::Candidates candidates = ops::likeliest(*fused, logits, std::min(budget, vocabulary));
    const ops::Tree expected = ops::grow_tree(*reference, anchors, candidates, tree.width());
    EXPECT_TRUE(tree.tokens.equal(expected.tokens) && tree.depths.equal(expected.depths) &&
                tree.paths.equal(expected.paths))
        << levels << " levels, budget " << budget;

    const Tensor path = deepest_paths(tree).clamp_min(0).to(at::kLong);
    const Tensor choices = tree.tokens.gather(1, path).gather(1, (tree.depths + 1).clamp_max(31).to(at::kLong));
    choices[1].random_(vocabulary);
    const ops::Walk walk = ops::walk_tree(*fused, tree, choices.flatten());
    const ops::Walk expected_walk = ops::walk_tree(*reference, tree, choices.flatten());
    EXPECT_EQ(walk.counts[0].item<int>(), tree.depths[0].max().item<int>() + 1);
    for (const auto member : {&ops::Walk::paths, &ops::Walk::counts, &ops::Walk::emitted, &ops::Walk::last}) {
      EXPECT_TRUE((walk.*member).equal(expected_walk.*member)) << levels << " levels, budget " << budget;
    }
  }
}

TEST_F(DraftTreeKernel, BreaksTiesAsTheReferenceDoes) {
  const Tensor anchors = at::tensor({0}, at::kInt).to(device);
  const Tensor logits = at::zeros({4, 3}, fused->tensor_options());
  EXPECT_EQ(prefixes_of(ops::grow_tree(*fused, anchors, logits, 60), 0), best_by_brute_force(logits.cpu(), 60));
}

}  // namespace
}  // namespace blockdraft::testing
