// What the decoding kernels of Gated DeltaNet share. A warp takes one head, with four channels in each lane.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/decode/cached_delta.h"
#include "kernels/gemm/quantise.cuh"

namespace blockdraft::kernels::cached_delta {

constexpr int kSize = kCachedDeltaSize;

struct alignas(16) Four {
  float x[4];

  __device__ Four operator*(float factor) const { return {x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}; }
  __device__ void add(float factor, const Four& other) {
    for (int i = 0; i < 4; ++i) x[i] += factor * other.x[i];
  }
  __device__ float dot(const Four& other) const {
    return x[0] * other.x[0] + x[1] * other.x[1] + x[2] * other.x[2] + x[3] * other.x[3];
  }
};

struct alignas(8) FourBf16 {
  Bf16 x[4];
};

__device__ inline Four& four(float* at) { return *reinterpret_cast<Four*>(at); }
__device__ inline const Four& four(const float* at) { return *reinterpret_cast<const Four*>(at); }
__device__ inline FourBf16& four(Bf16* at) { return *reinterpret_cast<FourBf16*>(at); }
__device__ inline const FourBf16& four(const Bf16* at) { return *reinterpret_cast<const FourBf16*>(at); }

__device__ inline float sum_over_lanes(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

__device__ inline float* state_of(const DeltaMemory& memory, int64_t cache_index, int head) {
  return memory.states + (cache_index * memory.value_heads + head) * kSize * kSize;
}

__device__ inline void add_tap(Four& sum, const Four& weight, const FourBf16& input) {
  for (int i = 0; i < 4; ++i) sum.x[i] += weight.x[i] * __bfloat162float(input.x[i]);
}

/// SiLU of a convolution's sum, and unit lengths for q and k. `head` counts the heads of q, then of k, then of v.
__device__ inline Four feature_of(Four sum, const DeltaMemory& memory, int head) {
  for (float& x : sum.x) x *= sigmoid(x);
  if (head >= 2 * memory.key_heads) return sum;
  return sum * (rsqrtf(sum_over_lanes(sum.dot(sum)) + 1e-6F) * (head < memory.key_heads ? rsqrtf(kSize) : 1));
}

/// A token decays the state by exp(-decay_rate * time_step).
__device__ inline float time_step(const CachedDelta& a, int64_t row, int head) {
  return softplus(__bfloat162float(a.a[row * a.a_stride + head]) + a.dt_bias[head]);
}

__device__ inline float beta_of(const CachedDelta& a, int64_t row, int head) {
  return sigmoid(__bfloat162float(a.b[row * a.b_stride + head]));
}

/// A head is one block of a quantised row.
__device__ inline void store_head(const CachedDelta& a, int64_t row, int head, const FourBf16& values) {
  static_assert(kSize == kScaleBlock);
  const int lane = threadIdx.x % 32;
  const int64_t offset = (row * a.memory.value_heads + head) * kSize + lane * 4;
  if (a.out != nullptr) {
    four(a.out + offset) = values;
    return;
  }
  Four floats;
  float peak = 0;
  for (int i = 0; i < 4; ++i) {
    floats.x[i] = __bfloat162float(values.x[i]);
    peak = fmaxf(peak, fabsf(floats.x[i]));
  }
  const float scale = scale_for(reduce_lanes(peak, Max{}));
  if (lane == 0) block_scale(a.quantised, row, head * kSize) = scale;
  *reinterpret_cast<uint32_t*>(a.quantised.values + offset) = four_codes(floats.x, 1 / scale);
}

/// The gated norm.
__device__ inline void write_output(const CachedDelta& a, int64_t row, int head, const Four& read) {
  const int column = threadIdx.x % 32 * 4;
  const float scale = rsqrtf(sum_over_lanes(read.dot(read)) / kSize + a.eps);
  const FourBf16 gates = four(a.z + row * a.z_stride + head * kSize + column);
  FourBf16 out;
  for (int i = 0; i < 4; ++i) {
    const float gate = __bfloat162float(gates.x[i]);
    out.x[i] = __float2bfloat16(read.x[i] * scale * a.gain[column + i] * gate * sigmoid(gate));
  }
  store_head(a, row, head, out);
}

}  // namespace blockdraft::kernels::cached_delta
