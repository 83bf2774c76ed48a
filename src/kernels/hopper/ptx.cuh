// Hopper's copy engine, the barriers that it signals, and stmatrix. tests/emulator/kernels/hopper/ptx.cuh
// mirrors this file.
#pragma once

#include <cuda.h>

#include "kernels/common/ptx.cuh"

namespace blockdraft::kernels {

/// A barrier in shared memory (an mbarrier). A phase ends when all its arrivals and expected bytes have come, and the
/// next begins. Threads wait without arriving.
class PhaseBarrier {
 public:
  /// One thread calls this, then `publish_barriers`, and then all meet at __syncthreads.
  __device__ void set_up(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Arrives, and keeps the phase open until `copy_box_async` has brought so many bytes.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  /// Arrives later, when what this thread has started with `copy_async` is complete.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Waits for the end of `phase`, which must be the current one or the one before. The first is 0, and -1 has ended.
  __device__ void await(unsigned phase) {
    uint32_t ended = 0;
    while (ended == 0) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(phase % 2)
                   : "memory");
    }
  }

 private:
  uint64_t state_;
};

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Describes a matrix to the copy engine. A kernel takes it as a __grid_constant__ parameter.
using BoxMap = CUtensorMap;

/// For copying boxes of `box_rows` x 128 bytes from a contiguous matrix. They arrive with the swizzle of a Tile, and
/// what lies outside the matrix reads as zero.
inline BoxMap map_boxes(const void* matrix, uint64_t rows, uint64_t row_bytes, uint32_t box_rows) {
  // Looked up, so that the library loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    if (function == nullptr) check(cudaErrorSymbolNotFound);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {row_bytes, rows};
  const cuuint32_t box[] = {128, box_rows};
  const cuuint32_t steps[] = {1, 1};
  BoxMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(matrix), sizes, &row_bytes,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) check(cudaErrorInvalidValue);
  return map;
}

/// One thread starts to copy the box whose corner is (row, byte), and its bytes count toward `barrier`.
__device__ inline void copy_box_async(void* shared, const BoxMap& map, int row, int byte, PhaseBarrier& barrier,
                                      uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

/// The reverse of load_matrices.
__device__ inline void store_matrices(void* row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)), "r"(in[0]),
               "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

/// The reverse of load_matrices_transposed.
__device__ inline void store_matrices_transposed(void* row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

}  // namespace blockdraft::kernels
