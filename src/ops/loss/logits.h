// Allocates logits with the row alignment that the loss kernels need.
#pragma once

#include "base/arithmetic.h"
#include "kernels/loss/head.h"
#include "ops/launch.h"

namespace blockdraft::ops {

/// The row stride is padded so that each row begins at a multiple of eight values.
inline Tensor allocate_logits(const Tensor& hidden, int64_t vocabulary, int64_t extra_rows = 0) {
  return hidden.new_empty({hidden.size(0) + extra_rows, round_up(vocabulary, 8)}).narrow(1, 0, vocabulary);
}

inline kernels::Logits kernel_logits(const Tensor& logits) {
  return {
      .values = strided(logits), .row_stride = logits.stride(0), .rows = logits.size(0), .vocabulary = logits.size(1)};
}

}  // namespace blockdraft::ops
