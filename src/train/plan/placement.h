// Which devices the workers of one process might run on.
#pragma once

#include <vector>

#include "train/config/settings.h"
#include "train/plan/machine.h"

namespace blockdraft {

/// A device for each worker.
struct Placement {
  std::vector<at::Device> targets;
  std::vector<at::Device> drafters;
};

/// The one that the settings name. If they name none: both roles on every GPU, and then each split between the roles.
std::vector<Placement> candidate_placements(const TrainSettings& settings, int64_t accumulate, const Machine& machine,
                                            int64_t processes);

}  // namespace blockdraft
