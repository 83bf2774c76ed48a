// The parts of a target, each read from a WeightSource.
#pragma once

#include "target/config.h"
#include "target/vocabulary.h"

namespace blockdraft {

Vocabulary read_vocabulary(WeightSource& source, const TargetConfig& config, bool tied);
Layer read_layer(WeightSource& source, const TargetConfig& config, int64_t layer);
ops::Norm read_final_norm(WeightSource& source, const TargetConfig& config);

}  // namespace blockdraft
