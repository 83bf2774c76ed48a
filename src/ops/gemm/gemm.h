// The matrix product under every layer, in bf16, fp32 or FP8.
#pragma once

#include "ops/gemm/quantise.h"

namespace blockdraft::ops {

/// Products of many rows are tuned only for multiples of this. Other counts are a prompt's length, and do not recur.
constexpr int64_t kRowGrain = 64;

/// out = left right^T. A factor may have any row stride, and unless it is quantised it may be a transposed view.
struct Gemm {
  Operand left;   // [rows, depth]
  Operand right;  // [columns, depth], scaled as `left` is; or quantised alone, if the product is thin
  Tensor out;    // [rows, columns], with any row stride: bf16 or fp32
  Tensor bias;   // [columns], optional
  bool accumulate = false;
  /// Lets Hopper sum FP8 terms in its short accumulators. That errs by 0.5% at a depth of 35,000, and more beyond.
  bool fast_sums = false;
  bool tuned = true;  // or else it takes the library's first choice, and times nothing
};

/// Whether so few rows go through a kernel that is bound by reading `right`, and gains nothing from a quantised `left`.
bool is_skinny(int64_t rows, int64_t depth);

void multiply(const Backend& backend, const Gemm& product);

}  // namespace blockdraft::ops
