// Sums and maxima across threads, in a fixed order. Every thread takes part, and gets the result.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

struct Sum {
  template <class T>
  __device__ T operator()(T left, T right) const {
    return left + right;
  }
};

struct Max {
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
  __device__ int operator()(int left, int right) const { return left > right ? left : right; }
};

struct Min {
  __device__ int operator()(int left, int right) const { return left < right ? left : right; }
};

/// Reduces within each group of `lanes` neighbouring lanes, a power of two.
template <class T, class Combine>
__device__ T reduce_lanes(T value, Combine combine, int lanes = 32) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// The sum of `value` over the lanes before this one.
template <class T>
__device__ T sum_before_lane(T value) {
  const int lane = threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += earlier;
  }
  const T before = __shfl_up_sync(kAllLanes, value, 1);
  return lane > 0 ? before : 0;
}

/// Reduces over a one-dimensional thread block of whole warps.
template <class T, class Combine>
__device__ T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = reduce_lanes(value, combine);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

}  // namespace blockdraft::kernels
