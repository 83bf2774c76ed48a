// Vectors of eight neighbouring values, which in bf16 are one 16-byte load or store.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

constexpr int kVectorSize = 8;

struct alignas(16) Floats {
  float values[kVectorSize];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

/// Eight bf16 values as they lie in memory, which takes half the registers of Floats.
using Packed = uint4;

__device__ inline Packed load_packed(const Bf16* source) { return *reinterpret_cast<const Packed*>(source); }

__device__ inline Floats to_floats(Packed packed) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
  Floats floats;
#pragma unroll
  for (int i = 0; i < kVectorSize / 2; ++i) {
    floats[2 * i] = __uint_as_float(pairs[i] << 16);
    floats[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000U);
  }
  return floats;
}

__device__ inline Packed to_bf16(const Floats& floats) {
  const auto pair = [&](int i) {
    const __nv_bfloat162_raw bits = __floats2bfloat162_rn(floats[i], floats[i + 1]);
    return bits.x | static_cast<uint32_t>(bits.y) << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

__device__ inline Floats load(const Bf16* source) { return to_floats(load_packed(source)); }
__device__ inline Floats load(const float* source) { return *reinterpret_cast<const Floats*>(source); }

__device__ inline void store(Bf16* destination, Packed packed) { *reinterpret_cast<Packed*>(destination) = packed; }
__device__ inline void store(Bf16* destination, const Floats& floats) { store(destination, to_bf16(floats)); }
__device__ inline void store(float* destination, const Floats& floats) {
  *reinterpret_cast<Floats*>(destination) = floats;
}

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
