// What is to be trained, and how: the settings, with every default that follows from the target filled in.
#pragma once

#include "drafter/config.h"
#include "drafter/loss.h"
#include "train/config/settings.h"

namespace blockdraft {

struct Recipe {
  /// Reads no weights. Refuses settings that are impossible for this target, or that contradict `settings.init`.
  Recipe(TrainSettings given, TargetConfig target_config);

  TrainSettings settings;
  TargetConfig target;
  DrafterConfig drafter;
  Loss loss;

  int64_t anchors() const { return *settings.anchors; }
  int64_t accumulate() const { return *settings.accumulate; }
  /// How many of the target's layers run, and how many numbers it hands over for each token.
  int64_t target_depth() const { return loss.needs_teacher() ? target.layers : drafter.tapped_depth(); }
  int64_t readout_width() const { return drafter.feature_width() + (loss.needs_teacher() ? target.hidden : 0); }

  /// Fills in the settings that follow from the size of the data.
  void fit_to_epoch(int64_t micro_batches);
};

}  // namespace blockdraft
