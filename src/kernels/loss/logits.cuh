// Helpers for kernels in which a thread block takes one row of logits.
#pragma once

#include <climits>
#include <cmath>

#include "kernels/common/ptx.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/loss/head.h"

namespace blockdraft::kernels::over_logits {

constexpr int kThreads = 512;
constexpr int kBatch = 4;  // vectors that a thread has in flight
constexpr int kStep = kThreads * kVectorSize;

/// The vector that was loaded from `column`, with -inf past the row's end.
__device__ inline Floats to_logits(Packed packed, int column, int vocabulary) {
  Floats logits = to_floats(packed);
  if (column + kVectorSize > vocabulary) {
    logits = each([&](int j) { return column + j < vocabulary ? logits[j] : -INFINITY; });
  }
  return logits;
}

/// Calls visit(column, logits) on this thread's vectors, in rising order.
template <class Visit>
__device__ void for_own_vectors(const Bf16* row, int vocabulary, Visit visit) {
  for (int first = threadIdx.x * kVectorSize; first < vocabulary; first += kBatch * kStep) {
    Packed batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < vocabulary) batch[i] = load_packed(row + first + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kStep;
      if (column >= vocabulary) break;
      visit(column, to_logits(batch[i], column, vocabulary));
    }
  }
}

/// The largest logit, and the lowest token that has it.
struct Top {
  float logit = -INFINITY;
  int token = 0;

  __device__ void meet(int column, const Floats& logits) {
    float largest = logits[0];
#pragma unroll
    for (int j = 1; j < kVectorSize; ++j) largest = fmaxf(largest, logits[j]);
    if (!(largest > logit)) return;
    logit = largest;
#pragma unroll
    for (int j = kVectorSize - 1; j >= 0; --j) {
      if (logits[j] == largest) token = column + j;
    }
  }

  __device__ Top of_block() const {
    const float largest = reduce_block(logit, Max{});
    return {largest, reduce_block(logit == largest ? token : INT_MAX, Min{})};
  }
};

}  // namespace blockdraft::kernels::over_logits
