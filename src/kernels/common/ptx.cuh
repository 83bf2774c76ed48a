// The inline PTX that every supported GPU runs. tests/emulator/kernels/common/ptx.cuh mirrors this file.
//
// Fragments, for lane l of a warp, with r = l / 4 and c = l % 4:
//   accumulator [16, 8]   (r, 2c) (r, 2c+1) (r+8, 2c) (r+8, 2c+1)
//   bf16 A [16, 16]       pairs from (r, 2c) (r+8, 2c) (r, 2c+8) (r+8, 2c+8)
//   bf16 B [k 16, n 8]    pairs from (2c, r) (2c+8, r)
//   tf32 A [16, 8]        (r, c) (r+8, c) (r, c+4) (r+8, c+4)
//   tf32 B [k 8, n 8]     (c, r) (c+4, r)
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

/// sum += A B
__device__ inline void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// sum += A B. Operands come from to_tf32; plain fp32 bits are truncated.
__device__ inline void mma_tf32(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline uint32_t to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

/// Four 8 x 8 matrices of 16-bit values. Lane l points to row l % 8 of matrix l / 8 (16 aligned bytes of shared
/// memory), and receives the pair from (r, 2c) of each.
__device__ inline void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

/// As load_matrices, but a lane receives (2c, r) and (2c+1, r).
__device__ inline void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Starts to copy 16 aligned bytes to shared memory. Unless `valid` it writes zeros, and reads nothing.
__device__ inline void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// Tells the L2 cache whether to evict what a copy reads before other data.
__device__ inline uint64_t cache_policy(bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

/// As copy_async, for bytes that are read only once, and so should be the first to leave the L2 cache.
__device__ inline void copy_once_async(void* shared, const void* global, bool valid = true) {
  const uint64_t policy = cache_policy(/*evict_first=*/true);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

/// As copy_async, for 4 bytes.
__device__ inline void copy_word_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 4 : 0)
               : "memory");
}

/// Makes a group of the copies that this thread has started since the last one.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest `Pending` groups. Other threads see the data after a barrier.
template <int Pending = 0>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// A barrier among `threads` threads, in whole warps. __syncthreads has id 0, and there are 16.
__device__ inline void sync_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts toward that barrier without waiting for it.
__device__ inline void arrive_at_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Four bytes as two pairs of 16-bit numbers, with their signs extended.
__device__ inline uint2 widen_signed_bytes(uint32_t bytes) {
  uint2 pairs;
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pairs.x) : "r"(bytes));
  asm("prmt.b32 %0, %1, 0, 0xb3a2;" : "=r"(pairs.y) : "r"(bytes));
  return pairs;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace blockdraft::kernels
