// The tiles of the Hopper GEMMs that have an epilogue of our own; wide_gemm.cuh has their main loop.
#pragma once

namespace blockdraft::kernels {

/// A thread block multiplies so many rows of x by so many rows of the weight at a time.
constexpr int kWideTileRows = 128;
constexpr int kWideTileColumns = 256;
/// A cluster's blocks take tiles that lie one above the other.
constexpr int kWideClusterBlocks = 2;

}  // namespace blockdraft::kernels
