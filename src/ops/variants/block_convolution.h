// DFlash 2's causal convolution over the slots of each block:
//   out[k] = sum over j <= k of (base[j] + delta[k][j]) * x[k - j],
// where a group of neighbouring channels shares its delta.
#pragma once

#include "ops/backend.h"
#include "ops/gradient.h"

namespace blockdraft::ops {

struct Convolution {
  Tensor base;    // [kernel size, H]
  Tensor deltas;  // [slots, kernel size, groups], with any stride between slots
  int64_t block_size = 0;
};

/// x [slots, H] -> [slots, H].
Tensor block_convolution(const Backend& backend, const Tensor& x, const Convolution& convolution);

/// Returns the gradient of x, contributes to that of the base, and overwrites the deltas with theirs.
Tensor block_convolution_backward(const Backend& backend, const Tensor& grad_out, const Tensor& x,
                                  const Convolution& convolution, Gradient& base);

}  // namespace blockdraft::ops
