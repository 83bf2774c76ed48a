// Features and replies from servers that run the target. Only its embedding, head and final norm are read here.
#pragma once

#include "features/server/read_ahead.h"
#include "features/source.h"

namespace blockdraft {

/// `rows` must outlive it. It is used from `load` on, so a plan needs none.
std::unique_ptr<FeatureSource> server_source(Path folder, TargetInfo target, ReadAhead* rows = nullptr);

}  // namespace blockdraft
