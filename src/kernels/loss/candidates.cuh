// Finds a row's likeliest tokens from the largest logit of each thread, and so reads only a few percent of it again.
#pragma once

#include "kernels/loss/logits.cuh"

namespace blockdraft::kernels::over_logits {

/// A logit and its token in one number that orders them: the higher logit first, then the lower token.
using Key = unsigned long long;

__device__ inline Key key_of(float logit, int token) {
  const unsigned bits = __float_as_uint(logit + 0.0F);  // -0 becomes 0
  return Key{bits >> 31 != 0 ? ~bits : bits | 0x80000000U} << 32 | static_cast<unsigned>(~token);
}

__device__ inline int token_of(Key key) { return static_cast<int>(~static_cast<unsigned>(key)); }

__device__ inline float logit_of(Key key) {
  const auto ordered = static_cast<unsigned>(key >> 32);
  return __uint_as_float(ordered >> 31 != 0 ? ordered & 0x7fffffffU : ~ordered);
}

/// A key that at least `count` of the threads' keys reach: the one of that place among the 32 lanes' largest.
__device__ inline Key lower_bound_of_best(Key own, int count) {
  __shared__ Key keys[kThreads];
  __shared__ Key bound;
  keys[threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.x < 32) {
    for (int other = threadIdx.x + 32; other < kThreads; other += 32) own = max(own, keys[other]);
    int place = 0;
    for (int lane = 0; lane < 32; ++lane) {
      const Key other = __shfl_sync(~0U, own, lane);
      place += other > own || (other == own && lane < static_cast<int>(threadIdx.x)) ? 1 : 0;
    }
    if (place == count - 1) bound = own;
  }
  __syncthreads();
  return bound;
}

/// Writes this row of `out`. The threads own runs of `Run` tokens in turn, by default as in for_own_vectors. `top` is
/// the thread's own, or has a later token of the same run. A negative `label` replaces no token. No thread returns
/// before all have finished reading the row.
template <int Run = kVectorSize>
__device__ void write_candidates(const Bf16* row, int vocabulary, Top top, int label, const Candidates& out) {
  constexpr int kRunVectors = Run / kVectorSize;
  constexpr int kCapacity = 256;
  __shared__ int owners[kThreads];  // the threads whose vectors may hold a candidate
  __shared__ Key found[kCapacity];
  __shared__ Key raised_bound;
  __shared__ int owner_count;
  __shared__ int found_count;
  if (threadIdx.x == 0) owner_count = 0;
  const Key label_key = label >= 0 ? key_of(__bfloat162float(row[label]), label) : ~Key{0};
  const Key own = top.logit > -INFINITY ? key_of(top.logit, top.token) : 0;
  Key bound = lower_bound_of_best(own, out.count);
  if (own >= bound) owners[atomicAdd(&owner_count, 1)] = threadIdx.x;

  // The atomics leave the order of both lists open, but keys are distinct and are sorted below.
  const int vectors_per_owner = (vocabulary + kThreads * Run - 1) / (kThreads * Run) * kRunVectors;
  while (true) {
    if (threadIdx.x == 0) found_count = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < owner_count * vectors_per_owner; i += kThreads) {
      const int vector = i % vectors_per_owner;
      const int run = vector / kRunVectors * kThreads + owners[i / vectors_per_owner];
      const int column = run * Run + vector % kRunVectors * kVectorSize;
      if (column >= vocabulary) continue;
      const Floats logits = load(row + column);
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) {
        const Key key = key_of(logits[j], column + j);
        if (key < bound || column + j >= vocabulary) continue;
        const int index = atomicAdd(&found_count, 1);
        if (index < kCapacity) found[index] = key;
      }
    }
    __syncthreads();

    const bool complete = found_count <= kCapacity;
    const int stored = min(found_count, kCapacity);
    Key key = 0;
    int place = kCapacity;
    if (static_cast<int>(threadIdx.x) < stored) {
      key = found[threadIdx.x];
      place = 0;
      for (int other = 0; other < stored; ++other) place += found[other] > key ? 1 : 0;
    }
    if (complete) {
      if (place >= out.count) return;
      if (place == out.count - 1) key = min(key, label_key);
      out.tokens[int64_t{blockIdx.x} * out.count + place] = token_of(key);
      out.logits[int64_t{blockIdx.x} * out.count + place] = logit_of(key);
      return;
    }
    // Too many reached the bound. The best of those that were stored give a higher one.
    if (place == out.count - 1) raised_bound = key;
    __syncthreads();
    bound = raised_bound;
  }
}

__device__ inline void write_no_candidates(const Candidates& out) {
  if (static_cast<int>(threadIdx.x) >= out.count) return;
  out.tokens[int64_t{blockIdx.x} * out.count + threadIdx.x] = -1;
  out.logits[int64_t{blockIdx.x} * out.count + threadIdx.x] = 0;
}

}  // namespace blockdraft::kernels::over_logits
