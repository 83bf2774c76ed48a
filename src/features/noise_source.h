// Random features that cost nothing, so that a benchmark can time the drafter's half of a step alone.
#pragma once

#include "features/source.h"

namespace blockdraft {

/// It has a random vocabulary, and writes no replies.
std::unique_ptr<FeatureSource> noise_source(TargetConfig config, uint64_t seed);

}  // namespace blockdraft
