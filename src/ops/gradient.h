// The accumulator that backward ops add a weight's gradient to.
#pragma once

#include <utility>

#include <ATen/core/Tensor.h>

namespace blockdraft::ops {

/// A weight's fp32 gradient. The first contribution of a step overwrites it, which spares a pass to clear it.
struct Gradient {
  at::Tensor sum;
  bool empty = true;

  /// Whether the caller's contribution must be added to `sum`, rather than replace it.
  bool begin_contribution() { return !std::exchange(empty, false); }

  void add(const at::Tensor& contribution) { begin_contribution() ? sum.add_(contribution) : sum.copy_(contribution); }
};

}  // namespace blockdraft::ops
