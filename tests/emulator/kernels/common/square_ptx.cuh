// Stands in for src/kernels/common/square_ptx.cuh.
#pragma once

#include <cuda_fp8.h>

#include "kernels/common/ptx.cuh"

namespace blockdraft::kernels {

/// bf16 holds every code exactly, so this is one bf16 MMA of the low halves of the registers and one of the high.
inline void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  for (const int shift : {0, 16}) {
    const auto dequantise = [&](uint32_t codes) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes >> shift & 0xffff, __NV_E4M3));
      return __float_as_uint(pair.x) >> 16 | __float_as_uint(pair.y);
    };
    mma_bf16(sum, {dequantise(a[0]), dequantise(a[1]), dequantise(a[2]), dequantise(a[3])}, dequantise(b0),
             dequantise(b1));
  }
}

inline uint32_t transpose_matrix(uint32_t pair) {
  const int lane = emulator::lane();
  const auto from_row = [&](int row) {
    return __shfl_sync(~0U, pair, row * 4 + lane / 8) >> lane / 4 % 2 * 16 & 0xffff;
  };
  const uint32_t low = from_row(lane % 4 * 2);
  return low | from_row(lane % 4 * 2 + 1) << 16;
}

inline void store_if(bool wanted, void* global, uint2 value) {
  if (wanted) *static_cast<uint2*>(global) = value;
}

}  // namespace blockdraft::kernels
