// How the loss ops hold and walk logits.
#pragma once

#include "base/arithmetic.h"
#include "kernels/loss/head.h"
#include "ops/launch.h"

namespace blockdraft::ops {

/// The row stride is padded so that each row begins at a multiple of eight values, as the kernels need.
inline Tensor allocate_logits(const Tensor& hidden, int64_t vocabulary, int64_t extra_rows = 0) {
  return hidden.new_empty({hidden.size(0) + extra_rows, round_up(vocabulary, 8)}).narrow(1, 0, vocabulary);
}

/// The rows that a reference implementation takes at a time: on a CPU, as many as stay in its cache in fp32.
inline int64_t reference_rows(const Tensor& logits) {
  constexpr int64_t kCachedLogits = 1 << 18;
  return logits.is_cpu() ? ceil_div(kCachedLogits, logits.size(1)) : logits.size(0);
}

inline kernels::Logits kernel_logits(const Tensor& logits) {
  return {
      .values = strided(logits), .row_stride = logits.stride(0), .rows = logits.size(0), .vocabulary = logits.size(1)};
}

}  // namespace blockdraft::ops
