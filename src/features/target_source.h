// Features from our own implementation of the target, with a copy on the devices of each target worker.
#pragma once

#include "features/source.h"

namespace blockdraft {

/// The model in `folder`. Only its config is read here, and an architecture that is not implemented is refused.
std::unique_ptr<FeatureSource> open_target_source(const Path& folder);

/// The same with random weights, for benchmarks.
std::unique_ptr<FeatureSource> random_target_source(TargetConfig config, uint64_t seed);

}  // namespace blockdraft
