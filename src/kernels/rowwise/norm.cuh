#pragma once

#include "kernels/rowwise/norm.h"
#include "kernels/common/vector.cuh"

namespace blockdraft::kernels {

__device__ inline Floats factors_of(const Gain& gain, Packed weight) {
  const Floats wide = widen(weight);
  return each([&](int j) { return wide[j] + (gain.plus_one ? 1.0F : 0.0F); });
}

/// x / rms times the gain, rounded where transformers rounds.
__device__ inline Packed apply_gain(const Gain& gain, const Floats& factors, const Floats& x, float inverse_rms) {
  Floats unit = each([&](int j) { return x[j] * inverse_rms; });
  if (!gain.plus_one) unit = widen(narrow(unit));
  return narrow(each([&](int j) { return unit[j] * factors[j]; }));
}

}  // namespace blockdraft::kernels
