// Stands in for src/kernels/common/launch.cuh.
#pragma once

#include <stdexcept>
#include <string>

#include "intrinsics.h"
#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kPortableSharedBytes = 99 * 1024;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error("CUDA error " + std::to_string(status));
}

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::dynamic_shared_memory());
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes, Stream,
            const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  emulator::run_grid(grid, block, shared_bytes, [&] { kernel(arguments...); });
}

}  // namespace blockdraft::kernels
