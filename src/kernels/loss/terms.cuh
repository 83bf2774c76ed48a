// Samples a row's terms from the sum of magnitudes that each thread has, and so reads only a part of the row again.
// The magnitudes lie end to end in the order of the threads, and within a thread in the order of its vectors.
#pragma once

#include "base/arithmetic.h"
#include "kernels/loss/logits.cuh"

namespace blockdraft::kernels::over_logits {

struct Term {
  int token = 0;
  float factor = 0;
};

/// The term that covers `point`, among those that for_each_term(visit) gives to each lane of a warp. Sums that were
/// taken in another order can put the point just past their end, so it is the last term with any magnitude that starts
/// at or before it.
template <class ForEachTerm>
__device__ Term term_among(float point, ForEachTerm for_each_term) {
  float magnitude = 0;
  for_each_term([&](Term term) { magnitude += fabsf(term.factor); });
  float start = sum_before_lane(magnitude);
  const int lane = reduce_lanes(magnitude > 0 && start <= point ? static_cast<int>(threadIdx.x % 32) : 0, Max{});
  Term found;
  for_each_term([&](Term term) {
    if (term.factor != 0 && start <= point) found = term;
    start += fabsf(term.factor);
  });
  return {__shfl_sync(kAllLanes, found.token, lane), __shfl_sync(kAllLanes, found.factor, lane)};
}

/// Writes this row of `out`. `magnitude` is the sum of the magnitudes of this thread's terms. Whole warps call
/// term_at(owner, point), which gives the term that covers a point among those of the thread `owner`.
template <class TermAt>
__device__ void write_terms(float magnitude, TermAt term_at, const Terms& out) {
  constexpr int kWarps = kThreads / 32;
  __shared__ float of_warps[kWarps];
  __shared__ float starts[kThreads];  // infinite for a thread with no magnitude
  __shared__ int tokens[kMaxTerms];
  __shared__ float factors[kMaxTerms];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  float start = sum_before_lane(magnitude);
  if (lane == 31) of_warps[warp] = start + magnitude;
  __syncthreads();
  float total = 0;
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) start += total;
    total += of_warps[other];
  }
  starts[threadIdx.x] = magnitude > 0 ? start : INFINITY;
  __syncthreads();

  const float spacing = total / out.count;
  const float shift = static_cast<float>((__float_as_uint(total) + blockIdx.x) * kGoldenStep) * 0x1p-32F;
  for (int index = warp; index < out.count; index += kWarps) {
    const float point = (index + shift) * spacing;
    int owner = 0;
    for (int thread = lane; thread < kThreads; thread += 32) owner = starts[thread] <= point ? thread : owner;
    owner = reduce_lanes(owner, Max{});
    const Term term = term_at(owner, point - starts[owner]);
    if (lane > 0) continue;
    tokens[index] = term.token;
    factors[index] = fabsf(term.factor) > spacing ? term.factor : copysignf(spacing, term.factor);
  }
  __syncthreads();
  for (int index = threadIdx.x; index < out.count; index += kThreads) {
    const int64_t place = int64_t{blockIdx.x} * out.count + index;
    out.tokens[place] = tokens[index];
    out.factors[place] = index > 0 && tokens[index] == tokens[index - 1] ? 0 : factors[index];
  }
}

/// The same, where a thread's terms are the vectors that for_own_vectors gives it. factor_of(value, token) gives a
/// token's factor from its value in `row`.
template <class Factor>
__device__ void write_terms(const Bf16* row, int vocabulary, float magnitude, Factor factor_of, const Terms& out) {
  const auto term_at = [&](int owner, float point) {
    const int span = ceil_div(vocabulary, 32 * kStep) * kStep;
    const int first = owner * kVectorSize + threadIdx.x % 32 * span;
    return term_among(point, [&](auto visit) {
      for (int column = first; column < min(first + span, vocabulary); column += kStep) {
        const Floats values = load(row + column);
#pragma unroll
        for (int j = 0; j < kVectorSize; ++j) {
          if (column + j < vocabulary) visit(Term{column + j, factor_of(values[j], column + j)});
        }
      }
    });
  };
  write_terms(magnitude, term_at, out);
}

__device__ inline void write_no_terms(const Terms& out) {
  for (int index = threadIdx.x; index < out.count; index += kThreads) {
    out.tokens[int64_t{blockIdx.x} * out.count + index] = 0;
    out.factors[int64_t{blockIdx.x} * out.count + index] = 0;
  }
}

}  // namespace blockdraft::kernels::over_logits
