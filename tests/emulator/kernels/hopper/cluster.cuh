// Stands in for src/kernels/hopper/cluster.cuh. Thread blocks run one after another, so each is a cluster by itself.
#pragma once

#include "kernels/hopper/ptx.cuh"

namespace blockdraft::kernels {

constexpr int kClusterBlocks = 1;

inline void sync_cluster() { __syncthreads(); }

inline void arrive_in_block(PhaseBarrier& barrier, int rank) {
  emulator::expect(rank == 0, "no such block in the cluster");
  barrier.arrive();
}

inline void multicast_box_async(void* shared, const BoxMap& map, int row, int byte, PhaseBarrier& barrier) {
  copy_box_async(shared, map, row, byte, barrier, /*policy=*/0);
}

template <class Kernel, class... Arguments>
void launch_clusters(Kernel kernel, unsigned clusters, dim3 block, int shared_bytes, Stream stream,
                     const Arguments&... arguments) {
  launch(kernel, clusters, block, shared_bytes, stream, arguments...);
}

}  // namespace blockdraft::kernels
