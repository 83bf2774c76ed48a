#include "ops/decode/draft_tree.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "kernels/decode/draft_tree.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

/// A candidate for the tree's next node.
struct Offer {
  float score;
  int parent;
  std::vector<int> ranks;  // of its path's tokens, each among the candidates of its level

  bool operator<(const Offer& other) const { return std::tie(score, other.ranks) < std::tie(other.score, ranks); }
};

/// One sequence, on the CPU: `candidates` are [levels, count], and `tree` holds only its root so far.
void grow_best_first(const Candidates& candidates, const Tree& tree) {
  const auto log_probs = candidates.log_probs.accessor<float, 2>();
  auto paths = tree.paths.accessor<int32_t, 2>();
  std::vector<float> scores{0};
  std::priority_queue<Offer> offers;
  const auto offer = [&](int parent, const std::vector<int>& ranks) {
    if (std::ssize(ranks) > log_probs.size(0) || ranks.back() >= log_probs.size(1)) return;
    offers.push({std::fmin(scores[parent] + log_probs[std::ssize(ranks) - 1][ranks.back()], 0.0F), parent, ranks});
  };
  offer(0, {0});
  for (int node = 1; node < paths.size(0); ++node) {
    auto [score, parent, ranks] = offers.top();
    offers.pop();
    const auto depth = static_cast<int>(ranks.size());
    scores.push_back(score);
    tree.tokens.accessor<int32_t, 1>()[node] = candidates.tokens.accessor<int32_t, 2>()[depth - 1][ranks.back()];
    tree.depths.accessor<int32_t, 1>()[node] = depth;
    std::copy_n(paths[parent].data(), depth, paths[node].data());
    paths[node][depth] = node;
    ranks.push_back(0);
    offer(node, ranks);
    ranks.pop_back();
    ++ranks.back();
    offer(parent, ranks);
  }
}

Tree grow_reference(const Tensor& anchors, const Candidates& candidates, int64_t width) {
  const int64_t sequences = anchors.size(0);
  const Tensor tokens = candidates.tokens.cpu().unflatten(0, {sequences, -1});
  const Tensor log_probs = candidates.log_probs.cpu().unflatten(0, {sequences, -1});
  const Tree tree{.tokens = anchors.cpu().unsqueeze(1).repeat({1, width}),
                  .depths = at::zeros({sequences, width}, at::kInt),
                  .paths = at::full({sequences, width, kPathLength}, -1, at::kInt)};
  tree.paths.select(2, 0).zero_();
  for (int64_t i = 0; i < sequences; ++i) {
    grow_best_first({tokens[i], log_probs[i]}, {tree.tokens[i], tree.depths[i], tree.paths[i]});
  }
  return {tree.tokens.to(anchors.device()), tree.depths.to(anchors.device()), tree.paths.to(anchors.device())};
}

Walk walk_reference(const Tree& tree, const Tensor& choices) {
  const Tensor nodes = tree.paths.clamp_min(0).flatten(1).to(at::kLong);
  const Tensor drafted = tree.tokens.gather(1, nodes).view_as(tree.paths);
  const Tensor chosen = choices.view_as(tree.tokens).gather(1, nodes).view_as(tree.paths);
  const Tensor agrees = (drafted.slice(2, 1) == chosen.slice(2, 0, -1)) | (tree.paths.slice(2, 1) < 0);
  const Tensor ends = (tree.depths * agrees.all(2)).argmax(1);
  const c10::List<std::optional<Tensor>> at_ends{at::arange(tree.sequences(), ends.options()), ends};
  const Tensor paths = tree.paths.index(at_ends);
  return {.paths = paths,
          .counts = tree.depths.index(at_ends) + 1,
          .emitted = at::where(paths < 0, -1, chosen.index(at_ends)),
          .last = choices.view_as(tree.tokens).index(at_ends)};
}

}  // namespace

int64_t tree_width(int64_t budget, int64_t levels, int64_t vocabulary) {
  int64_t nodes = 0;
  for (int64_t level = 0; level < levels; ++level) nodes = std::min(budget, (nodes + 1) * vocabulary);
  return nodes + 1;
}

Tree grow_tree(const Backend& backend, const Tensor& anchors, const Tensor& logits, int64_t budget) {
  const int64_t width = tree_width(budget, logits.size(0) / anchors.size(0), logits.size(1));
  return grow_tree(backend, anchors, likeliest(backend, logits, std::min(budget, logits.size(1))), width);
}

Tree grow_tree(const Backend& backend, const Tensor& anchors, const Candidates& candidates, int64_t width) {
  const int64_t sequences = anchors.size(0);
  const int64_t levels = candidates.tokens.size(0) / sequences;
  TORCH_CHECK(width <= kMaxTreeBudget + 1 && levels < kPathLength, "No tree has this size");
  TORCH_CHECK(width == tree_width(width - 1, levels, candidates.tokens.size(1)), "Too few candidates for the tree");
  if (!backend.fuses("grow_tree")) return grow_reference(anchors, candidates, width);

  Tree tree{.tokens = at::empty({sequences, width}, anchors.options()),
            .depths = at::empty({sequences, width}, anchors.options()),
            .paths = at::empty({sequences, width, kPathLength}, anchors.options())};
  launch(backend, kernels::GrowTree{.anchors = dense(anchors),
                                    .candidates = dense(candidates.tokens),
                                    .log_probs = dense(candidates.log_probs),
                                    .sequences = static_cast<int>(sequences),
                                    .levels = static_cast<int>(levels),
                                    .count = static_cast<int>(candidates.tokens.size(1)),
                                    .width = static_cast<int>(width),
                                    .tokens = dense(tree.tokens),
                                    .depths = dense(tree.depths),
                                    .paths = dense(tree.paths)});
  return tree;
}

Walk walk_tree(const Backend& backend, const Tree& tree, const Tensor& choices) {
  if (!backend.fuses("walk_tree")) return walk_reference(tree, choices);
  const int64_t sequences = tree.sequences();
  Walk walk{.paths = at::empty({sequences, kPathLength}, choices.options()),
            .counts = at::empty({sequences}, choices.options()),
            .emitted = at::empty({sequences, kPathLength}, choices.options()),
            .last = at::empty({sequences}, choices.options())};
  launch(backend, kernels::WalkTree{.tokens = dense(tree.tokens),
                                    .depths = dense(tree.depths),
                                    .paths = dense(tree.paths),
                                    .choices = dense(choices),
                                    .sequences = static_cast<int>(sequences),
                                    .width = static_cast<int>(tree.width()),
                                    .walked = dense(walk.paths),
                                    .counts = dense(walk.counts),
                                    .emitted = dense(walk.emitted),
                                    .last = dense(walk.last)});
  return walk;
}

}  // namespace blockdraft::ops
