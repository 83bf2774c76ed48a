// Rows on which the target's states are not finite. In a kernel's tile one such row can spoil its neighbours, since
// even a weight of zero keeps a NaN. So it takes further passes to tell which row is at fault.
#pragma once

#include <functional>

#include "data/dataset.h"

namespace blockdraft {

/// Runs the target, and says whether all the features of each token are finite.
using FiniteTokens = std::function<std::vector<bool>(const MicroBatch&)>;

/// Turns each row that is not finite by itself into padding with no anchor, and returns their numbers. The other rows
/// keep their places and anchors.
std::vector<int64_t> blank_faulty_rows(MicroBatch& batch, const FiniteTokens& finite_tokens);

struct FaultyTurns {
  std::vector<int64_t> turns;  // numbered from the tree's first row
  int64_t tokens = 0;          // that only they hold
};

/// The same for a tree. The target runs a shared prefix before what follows it, so no turn spoils another.
FaultyTurns blank_faulty_turns(MicroBatch& tree, const std::vector<bool>& finite);

}  // namespace blockdraft
