// Per-head RMSNorm with rotary position embedding. Element j of a head pairs with element j + r/2, and elements from
// r on are not rotated.
#pragma once

#include "ops/rowwise/norm.h"

namespace blockdraft::ops {

/// A further scale of 1 + rate * ln(1 + floor(position / period)).
struct ScaleGrowth {
  double rate = 0;
  int64_t period = 1;
};

struct Rotary {
  Tensor frequencies;  // [r/2] fp32, on the device
  double scale = 1;    // of both cos and sin
  ScaleGrowth growth;
};

/// positions [tokens] int32 -> [tokens, r] fp32: r/2 cosines, then r/2 sines. One table serves every layer.
Tensor rotation_table(const Rotary& rotary, const Tensor& positions);

/// heads [tokens, n, d], with any token and head strides -> contiguous. A norm without a weight is skipped.
Tensor norm_rope(const Backend& backend, const Tensor& heads, const Norm& norm, const Tensor& rotation);

/// Writes `grad_heads`, which may have any token stride. `grad_out` is contiguous, in the heads' dtype or in fp32.
void norm_rope_backward(const Backend& backend, const Tensor& grad_out, const Tensor& heads, const Norm& norm,
                        const Tensor& rotation, const Tensor& grad_heads, Gradient& weight);

}  // namespace blockdraft::ops
