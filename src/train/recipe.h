// What is to be trained, and how: the settings, with every default that follows from the target filled in.
#pragma once

#include "drafter/config.h"
#include "train/settings.h"

namespace blockdraft {

struct Recipe {
  /// Reads no weights. Refuses settings that are impossible for this target, or that contradict `settings.init`.
  Recipe(TrainSettings given, TargetConfig target_config);

  TrainSettings settings;
  TargetConfig target;
  DrafterConfig drafter;

  int64_t anchors() const { return *settings.anchors; }
  int64_t accumulate() const { return *settings.accumulate; }
  /// Fills in the settings that follow from the size of the data.
  void fit_to_epoch(int64_t micro_batches);
};

}  // namespace blockdraft
