// The general matrix multiplication (GEMM) under every layer, in bf16, fp32 or FP8.
#pragma once

#include "ops/gemm/quantise.h"

namespace blockdraft::ops {

/// A GEMM of many rows is tuned only if their count is a multiple of this. Other counts are prompt lengths, which do
/// not recur.
constexpr int64_t kRowGrain = 64;

/// out = left right^T. An operand may have any row stride, and unless it is quantised it may be a transposed view.
struct Gemm {
  Operand left;   // [rows, depth]
  Operand right;  // [columns, depth], scaled as `left` is; in a skinny GEMM it alone may be quantised
  Tensor out;     // [rows, columns], with any row stride: bf16 or fp32
  Tensor bias;    // [columns], optional
  bool accumulate = false;
  /// Lets Hopper sum FP8 terms in its low-precision accumulators. The error is 0.5% at a depth of 35,000, and grows
  /// with depth.
  bool fast_sums = false;
  /// No work in the stream writes `right`, so it may be read before that work ends.
  bool right_is_frozen = false;
};

/// Whether a GEMM of this shape takes the skinny kernel. Its time goes in reading `right`, so `left` is not quantised.
bool is_skinny(int64_t rows, int64_t depth);

void gemm(const Backend& backend, const Gemm& problem);

}  // namespace blockdraft::ops
