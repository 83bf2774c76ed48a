// Launches kernels.
#pragma once

#include <stdexcept>
#include <string>

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "kernels/common/types.h"

namespace blockdraft::kernels {

/// The most shared memory that a thread block can have on every supported GPU.
constexpr int kPortableSharedBytes = 99 * 1024;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

/// The block's dynamic shared memory.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Layout*>(dynamic_shared_bytes);
}

/// A kernel must ask for more than 48 KB.
template <class Kernel>
void allow_shared_bytes(Kernel kernel, int bytes) {
  if (bytes > 48 * 1024) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes, Stream stream,
            const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace blockdraft::kernels
