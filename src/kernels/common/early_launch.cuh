// Kernels that start before the one ahead of them in the stream has ended (programmatic dependent launch, from Hopper
// on). A decoding step has hundreds of kernels, and this hides the gaps between them.
// tests/emulator/kernels/common/early_launch.cuh mirrors this file.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

/// Lets the next kernel start once all blocks of this one have called this. Until `await_earlier_kernels`, a block may
/// write no global memory, and read only what no kernel in flight writes.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Every block of a kernel that is launched early must call this, so that its end implies that of all before it.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The first statement of a kernel that has nothing to do before the earlier ones end.
__device__ inline void begin_in_turn() {
  allow_next_kernel();
  await_earlier_kernels();
}

/// As `launch`, for a kernel that calls `await_earlier_kernels`.
template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes, Stream stream,
                  const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, kernel));
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid,
                                  .blockDim = block,
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = compiled.ptxVersion >= 90 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace blockdraft::kernels
