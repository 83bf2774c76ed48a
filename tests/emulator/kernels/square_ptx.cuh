// Stands in for src/kernels/square_ptx.cuh.
#pragma once

#include "kernels/launch.cuh"

namespace blockdraft::kernels {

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
