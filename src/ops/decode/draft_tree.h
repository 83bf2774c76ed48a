// DDTree: the likeliest continuations under a drafter, as one tree for the target to verify.
#pragma once

#include "ops/decode/sampling.h"
#include "ops/decode/step.h"

namespace blockdraft::ops {

constexpr int64_t kMaxTreeBudget = kMaxCandidates;

/// The nodes of a tree: the root and `budget` more, or fewer if `levels` and `vocabulary` do not allow so many.
int64_t tree_width(int64_t budget, int64_t levels, int64_t vocabulary);

/// anchors [S] int32 are the roots, and logits [S * levels, V] the drafter's for each position after them. A node's
/// score is the sum of log probabilities along its path. Nodes come best first, so a smaller tree is a prefix of this.
Tree grow_tree(const Backend& backend, const Tensor& anchors, const Tensor& logits, int64_t budget);
/// The same from each level's likeliest tokens. Of equal scores, the lexicographically smaller list of ranks is first.
Tree grow_tree(const Backend& backend, const Tensor& anchors, const Candidates& candidates, int64_t width);

/// All int32.
struct Walk {
  Tensor paths;    // [S, kPathLength]: the nodes that were visited, then -1
  Tensor counts;   // [S]: how many, the root included
  Tensor emitted;  // [S, kPathLength]: the choice at each, then -1
  Tensor last;     // [S]: the last of those choices, which no child held
};

/// choices [S * W] int32 are the target's next tokens. Descends from the root while a child holds the choice.
Walk walk_tree(const Backend& backend, const Tree& tree, const Tensor& choices);

}  // namespace blockdraft::ops
