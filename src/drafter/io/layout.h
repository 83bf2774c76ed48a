// Drafters on disk. The z-lab and speculators layouts are read, and the z-lab one is written.
#pragma once

#include "drafter/weights.h"

namespace blockdraft {

/// Refuses a drafter that this code would misread, or that was made for another target.
DrafterConfig read_drafter_config(const Path& folder, const TargetConfig& target);

/// Refuses tensors that are missing, misshapen, quantised, not finite or unknown.
void read_drafter_weights(const Path& folder, const DrafterConfig& config, const Buckets& weights);

/// The settings that no tensor's shape betrays, so that an engine can get them wrong and still run.
Json served_settings(const DrafterConfig& config);

/// Every setting that an engine might default is spelled out, in both spellings where there are two.
Json zlab_config(const DrafterConfig& config, const TargetConfig& target);

/// Stores the weights in bf16, as engines expect, with their `served_settings`, by which `check` finds an edited
/// config.
void write_drafter(const Path& folder, const DrafterConfig& config, const TargetConfig& target, const Buckets& weights);

/// Where published drafters of `count` layers tap a target, evenly spread and short of its last layer.
std::vector<int64_t> default_taps(int64_t target_layers, int64_t count);

}  // namespace blockdraft
