// Inline PTX for squares. tests/emulator/kernels/common/square_ptx.cuh mirrors this file.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

/// sum += A B in e4m3, 32 deep: as mma_bf16, with two codes in the place of each value. It needs sm_89.
__device__ inline void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

/// Transposes an 8 x 8 matrix of 16-bit values, held as load_matrices leaves it.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A predicated store. With `if` the compiler would branch around the store and its address, which stalls a warp that
/// has its scheduler to itself.
__device__ inline void store_if(bool wanted, void* global, uint2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(int{wanted}),
               "l"(global), "r"(value.x), "r"(value.y));
}

}  // namespace blockdraft::kernels
