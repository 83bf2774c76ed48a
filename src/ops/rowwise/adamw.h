// Gradient clipping with AdamW, over flat contiguous buffers. Nothing here waits for the device.
#pragma once

#include "ops/backend.h"

namespace blockdraft::ops {

/// Adds the sum of squares of an fp32 vector to `total`, an fp32 scalar. Gives the same bits on every run.
void add_squared_norm(const Backend& backend, const Tensor& values, const Tensor& total);

struct AdamWSettings {
  double learning_rate = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

/// Each [size] fp32.
struct AdamWState {
  Tensor master;
  Tensor mean;
  Tensor variance;
};

/// Updates `state` from gradient * scale, and rounds the master weights into `weights`. `scale`, which holds the
/// clipping, and `step`, counted from 1, are fp32 scalars on the device. If scale is 0 nothing is written.
void adamw_step(const Backend& backend, const AdamWSettings& settings, const Tensor& gradient, const Tensor& scale,
                const Tensor& step, const AdamWState& state, const Tensor& weights);

}  // namespace blockdraft::ops
