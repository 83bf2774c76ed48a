// Which devices the workers of one process might run on.
#pragma once

#include <vector>

#include "train/plan/plan.h"

namespace blockdraft {

using Devices = std::vector<at::Device>;

struct Placement {
  Devices targets;  // of the workers that have a whole target
  Devices drafters;
  std::vector<Devices> cut_targets;  // the stages of each
  int64_t stages_per_worker = 1;     // above 1, stages idle, and there are fewer activations to hold
};

/// What the settings name. If they name nothing: both roles on every GPU, and then each split between the roles.
std::vector<Placement> candidate_placements(const PlanInputs& inputs);

/// For when none of those fits: the ways to cut targets over the GPUs, with drafter workers beside them or among them.
std::vector<Placement> placements_with_cuts(const PlanInputs& inputs);

/// The devices of each target that writes replies, if the settings name none. That is every GPU by itself, unless the
/// target fits only if it is cut.
std::vector<Devices> writer_placement(const TargetConfig& target, ops::Precision precision, const Machine& machine);

}  // namespace blockdraft
