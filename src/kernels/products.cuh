// Tensor-core products behind one interface, so that a kernel is written once for every card and for Hopper
// (warpgroup.cuh). Eight neighbouring warps hold 16 rows each of a result.
#pragma once

#include "kernels/tile.cuh"

namespace blockdraft::kernels {

__device__ inline int first_row_of_warp() { return threadIdx.x / 32 % 8 * 16; }

/// A product may be under way until it is waited for. Until then, leave its operands and its result alone.
struct WarpProducts {
  /// Whether the architecture that is being compiled has these instructions.
  static constexpr bool kAvailable = true;

  /// sum = a * transpose(b)
  template <int N, int K>
  __device__ static void assign_transposed(Accumulator<N>& sum, const Operand<K>& a, const Tile<N, K>& b) {
    sum = {};
    multiply_transposed(sum, a, b);
  }

  template <int M, int N, int K>
  __device__ static void assign_transposed(Accumulator<N>& sum, const Tile<M, K>& a, const Tile<N, K>& b) {
    assign_transposed(sum, Operand<K>(a, first_row_of_warp()), b);
  }

  /// sum += a * b
  template <int N, int K>
  __device__ static void add(Accumulator<N>& sum, const Operand<K>& a, const Tile<K, N>& b) {
    multiply(sum, a, b);
  }

  /// Waits for all but the latest `Pending` products, and names the results that may now be read.
  template <int Pending, class... Sums>
  __device__ static void wait(Sums&...) {}
};

}  // namespace blockdraft::kernels
