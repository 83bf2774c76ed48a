// The two tables that a drafter borrows from its target.
#pragma once

#include "ops/gemm/linear.h"

namespace blockdraft {

/// A target's logits are soft_cap tanh(multiplier z / soft_cap) for its head's z, or with a cap of 0 just z.
struct LogitCap {
  double multiplier = 1;
  double soft_cap = 0;

  /// In place.
  at::Tensor apply(const at::Tensor& z) const {
    return soft_cap > 0 ? z.mul_(multiplier / soft_cap).tanh_().mul_(soft_cap) : z;
  }
};

struct Vocabulary {
  at::Tensor embedding;  // [V, H]
  ops::Linear head;      // [V, H]
  LogitCap cap;          // for the target's own logits. A drafter reads both tables as they are stored, as engines do
};

}  // namespace blockdraft
