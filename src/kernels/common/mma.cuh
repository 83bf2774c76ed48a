// Tensor-core matrix multiply-accumulate (MMA) with mma.sync, which every supported GPU has. warpgroup.cuh gives
// Hopper's instructions the same interface, so a kernel is written once with either as its parameter `Mma`. Eight
// neighbouring warps hold 16 rows each of a result.
#pragma once

#include "kernels/common/tile.cuh"

namespace blockdraft::kernels {

__device__ inline int first_row_of_warp() { return threadIdx.x / 32 % 8 * 16; }
__device__ inline int row_of_thread(int half) { return first_row_of_warp() + lane_index() / 4 + half * 8; }

/// Callers treat each MMA as asynchronous, as it is on Hopper: until `wait`, they leave its operands and result alone.
struct WarpMma {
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

  /// sum += a * transpose(b)
  template <int M, int N, int K>
  __device__ static void add_transposed(Accumulator<N>& sum, const Tile<M, K>& a, const Tile<N, K>& b) {
    multiply_transposed(sum, Operand<K>(a, first_row_of_warp()), b);
  }

  /// sum += a * b
  template <int N, int K>
  __device__ static void add(Accumulator<N>& sum, const Operand<K>& a, const Tile<K, N>& b) {
    multiply(sum, a, b);
  }

  /// sum += a * transpose(b), for a lower triangular b whose 16 x 16 square (i, j) lies at corner(i, j) in `tile`.
  template <int N, int Rows, class Corner>
  __device__ static void add_lower_transposed(Accumulator<N>& sum, const Operand<N>& a, const Tile<Rows, 64>& tile,
                                              Corner corner) {
#pragma unroll
    for (int j = 0; j < N / 16; ++j) {
#pragma unroll
      for (int i = j; i < N / 16; ++i) {
        uint32_t b[4];
        tile.load_b_transposed(b, corner(i, j).x, corner(i, j).y);
        mma_bf16(sum.values[2 * i], a.squares[j], b[0], b[1]);
        mma_bf16(sum.values[2 * i + 1], a.squares[j], b[2], b[3]);
      }
    }
  }

  /// Waits for all but the latest `Pending` MMAs, and names the results that may now be read.
  template <int Pending, class... Sums>
  __device__ static void wait(Sums&...) {}
};

}  // namespace blockdraft::kernels
