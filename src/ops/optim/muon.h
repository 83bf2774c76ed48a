// Muon's elementwise work, over flat contiguous buffers of one size. `scale` is an fp32 scalar on the device, as in
// `adamw_step`, and 0 skips the step.
#pragma once

#include "ops/backend.h"

namespace blockdraft::ops {

/// Moves `mean` towards gradient * scale, and overwrites the gradient with Nesterov's look ahead. A skipped step leaves
/// `mean` as it is, and zeros in the gradient.
void muon_momentum(const Backend& backend, double momentum, const Tensor& gradient, const Tensor& scale,
                   const Tensor& mean);

struct MuonStepSettings {
  double learning_rate = 0;
  double weight_decay = 0;
};

/// Decays the master weights, moves them against `direction`, and rounds them into `weights`.
void muon_step(const Backend& backend, const MuonStepSettings& settings, const Tensor& direction, const Tensor& scale,
               const Tensor& master, const Tensor& weights);

}  // namespace blockdraft::ops
