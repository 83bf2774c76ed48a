// Hopper's clusters: thread blocks that run at the same time, and can write to each other's shared memory.
// tests/emulator/kernels/hopper/cluster.cuh stands in for this file.
#pragma once

#include "kernels/hopper/ptx.cuh"

namespace blockdraft::kernels {

/// A cluster is so many neighbouring thread blocks of a one-dimensional grid.
constexpr int kClusterBlocks = 2;

/// A barrier among all threads of the cluster.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Arrives at the barrier that lies at the same place in the cluster's block `rank`.
__device__ inline void arrive_in_block(PhaseBarrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

/// As `copy_box_async`, to the same place in every block of the cluster. The bytes count toward each one's barrier.
__device__ inline void multicast_box_async(void* shared, const BoxMap& map, int row, int byte, PhaseBarrier& barrier) {
  constexpr uint16_t kAllBlocks = (1 << kClusterBlocks) - 1;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&barrier)), "h"(kAllBlocks)
      : "memory");
}

/// As `launch`, with `clusters` clusters.
template <class... Parameters, class... Arguments>
void launch_clusters(void (*kernel)(Parameters...), unsigned clusters, dim3 block, int shared_bytes, Stream stream,
                     const Arguments&... arguments) {
  if (clusters == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  cudaLaunchAttribute shape{.id = cudaLaunchAttributeClusterDimension};
  shape.val.clusterDim = {kClusterBlocks, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = clusters * kClusterBlocks,
                                  .blockDim = block,
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = stream,
                                  .attrs = &shape,
                                  .numAttrs = 1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace blockdraft::kernels
