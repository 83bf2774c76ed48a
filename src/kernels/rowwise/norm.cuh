// Applies RMSNorm's gain, for the kernels of both the norm and the rotary embedding.
#pragma once

#include "kernels/common/vector.cuh"
#include "kernels/rowwise/norm.h"

namespace blockdraft::kernels {

__device__ inline Floats factors_of(const Gain& gain, Packed weight) {
  const Floats floats = to_floats(weight);
  return each([&](int j) { return floats[j] + (gain.plus_one ? 1.0F : 0.0F); });
}

/// x / rms times the gain, rounded where transformers rounds.
__device__ inline Packed apply_gain(const Gain& gain, const Floats& factors, const Floats& x, float inverse_rms) {
  Floats unit = each([&](int j) { return x[j] * inverse_rms; });
  if (!gain.plus_one) unit = to_floats(to_bf16(unit));
  return to_bf16(each([&](int j) { return unit[j] * factors[j]; }));
}

}  // namespace blockdraft::kernels
