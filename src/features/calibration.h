// What the target makes of a few training rows, before the first step.
#pragma once

#include "features/source.h"

namespace blockdraft {

struct Calibration {
  std::optional<double> agreement;  // the share of the trained tokens that the target finds likeliest, if it tells
  Tensor mean_squares;              // [taps * H] fp32 on the host: of each channel of the taps
};

/// Refuses `taps` that hold only zeros.
Calibration calibrate(const FeatureSource& source, const std::vector<Row>& rows, const std::vector<int64_t>& taps);

}  // namespace blockdraft
