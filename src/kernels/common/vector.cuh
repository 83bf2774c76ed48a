// Eight neighbouring values: what one 16-byte access to bf16 moves.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

constexpr int kVectorSize = 8;

struct alignas(16) Floats {
  float values[kVectorSize];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

/// As they lie in memory, in half the registers.
using Packed = uint4;

__device__ inline Packed load_packed(const Bf16* source) { return *reinterpret_cast<const Packed*>(source); }

__device__ inline Floats widen(Packed packed) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
  Floats wide;
#pragma unroll
  for (int i = 0; i < kVectorSize / 2; ++i) {
    wide[2 * i] = __uint_as_float(pairs[i] << 16);
    wide[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000U);
  }
  return wide;
}

__device__ inline Packed narrow(const Floats& wide) {
  const auto pair = [&](int i) {
    const __nv_bfloat162_raw bits = __floats2bfloat162_rn(wide[i], wide[i + 1]);
    return bits.x | static_cast<uint32_t>(bits.y) << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

__device__ inline Floats load(const Bf16* source) { return widen(load_packed(source)); }
__device__ inline Floats load(const float* source) { return *reinterpret_cast<const Floats*>(source); }

__device__ inline void store(Bf16* destination, Packed packed) { *reinterpret_cast<Packed*>(destination) = packed; }
__device__ inline void store(Bf16* destination, const Floats& wide) { store(destination, narrow(wide)); }
__device__ inline void store(float* destination, const Floats& wide) { *reinterpret_cast<Floats*>(destination) = wide; }

/// The vector whose element j is `element(j)`.
template <class Element>
__device__ Floats each(Element element) {
  Floats result;
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) result[j] = element(j);
  return result;
}

__device__ inline float dot(const Floats& left, const Floats& right) {
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) sum += left[j] * right[j];
  return sum;
}

}  // namespace blockdraft::kernels
