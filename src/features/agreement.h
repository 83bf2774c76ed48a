// A check of the data and the target against each other, before training.
#pragma once

#include "features/source.h"

namespace blockdraft {

/// The share of the rows' trained tokens that the target finds likeliest. Refuses `taps` that hold only zeros.
double agreement(const FeatureSource& source, const std::vector<Row>& rows, const std::vector<int64_t>& taps);

}  // namespace blockdraft
