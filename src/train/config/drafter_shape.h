// The drafter that the settings describe: that of --init, or one scaled to the target.
#pragma once

#include "drafter/config.h"
#include "train/config/settings.h"

namespace blockdraft {

DrafterConfig resolve_drafter(const TrainSettings& settings, const TargetInfo& target);

void write_back(const DrafterConfig& drafter, TrainSettings& settings);

}  // namespace blockdraft
