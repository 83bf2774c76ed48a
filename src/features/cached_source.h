// Another source's features, computed in the first epoch and kept for the later ones.
#pragma once

#include "features/feature_cache.h"
#include "features/source.h"

namespace blockdraft {

std::unique_ptr<FeatureSource> cached_source(std::unique_ptr<FeatureSource> inner, std::unique_ptr<FeatureCache> cache);

}  // namespace blockdraft
