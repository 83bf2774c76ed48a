// Inline PTX for moving squares. tests/emulator/kernels/square_ptx.cuh mirrors this file.
#pragma once

#include "kernels/launch.cuh"

namespace blockdraft::kernels {

/// Of an 8 x 8 matrix of 16-bit values, held as load_matrices leaves it.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// The compiler would branch around the store and its address, which stalls a warp that has its scheduler to itself.
__device__ inline void store_if(bool wanted, void* global, uint2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(int{wanted}),
               "l"(global), "r"(value.x), "r"(value.y));
}

}  // namespace blockdraft::kernels
