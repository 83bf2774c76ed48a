// Tiles of bf16 in shared memory, and a warp's tensor-core multiplications by them. ptx.cuh shows which elements each
// lane holds.
#pragma once

#include "kernels/common/ptx.cuh"

namespace blockdraft::kernels {

__device__ inline int lane_index() { return threadIdx.x % 32; }

__device__ inline uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

/// Panels of 64 columns, with each row's 16-byte chunks permuted so that no access has bank conflicts. This is also
/// the 128-byte swizzle of Hopper's wgmma, if the tile is aligned to 1024 bytes.
template <int Rows, int Columns>
struct Tile {
  static_assert(Rows % 8 == 0 && Columns % 64 == 0);
  alignas(16) Bf16 panels[Columns / 64][Rows][64];

  __device__ Bf16* at(int row, int column) { return &panels[column / 64][row][(column % 64) ^ (row % 8 * 8)]; }
  __device__ const Bf16* at(int row, int column) const { return const_cast<Tile*>(this)->at(row, column); }

  /// The columns from `index` * N on, as a tile of their own.
  template <int N>
  __device__ const Tile<Rows, N>& part(int index) const {
    return reinterpret_cast<const Tile<Rows, N>*>(this)[index];
  }

  /// The first `Threads` threads start to copy `count` rows that lie `stride` apart. The other rows become zero.
  template <int Threads>
  __device__ void fetch(const Bf16* first, int64_t stride, int count) {
    constexpr int kChunks = Columns / 8;
    static_assert(Threads % kChunks == 0 && Rows * kChunks % Threads == 0);
    constexpr int kRowsAtOnce = Threads / kChunks;
    const int row = threadIdx.x / kChunks;
    const int column = threadIdx.x % kChunks * 8;
    const Bf16* source = first + row * stride + column;
#pragma unroll
    for (int step = 0; step < Rows; step += kRowsAtOnce, source += kRowsAtOnce * stride) {
      // The swizzle repeats every eight rows.
      copy_async(at(row + step % 8, column) + step / 8 * 8 * 64, source, step < count - row);
    }
  }

  /// The 16 x 16 square at (row, column) as operand A.
  __device__ void load_a(uint32_t (&a)[4], int row, int column) const {
    load_matrices(a, at(row + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  /// Its transpose as operand A.
  __device__ void load_a_transposed(uint32_t (&a)[4], int row, int column) const {
    load_matrices_transposed(a, at(row + lane_index() % 8 + lane_index() / 16 * 8, column + (lane_index() & 8)));
  }

  /// The square, read as [k, n], as two operands B: {b[0], b[1]} for the first 8 of n and {b[2], b[3]} for the rest.
  __device__ void load_b(uint32_t (&b)[4], int row, int column) const {
    load_matrices_transposed(b, at(row + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  /// The same for a square that is read as [n, k].
  __device__ void load_b_transposed(uint32_t (&b)[4], int row, int column) const {
    load_matrices(b, at(row + lane_index() % 8 + lane_index() / 16 * 8, column + (lane_index() & 8)));
  }
};

/// A warp's [16, Columns] matrix of fp32 sums.
template <int Columns>
struct Accumulator {
  float values[Columns / 8][4] = {};

  /// Where values[i][j] lies.
  __device__ static int row(int j) { return lane_index() / 4 + j / 2 * 8; }
  __device__ static int column(int i, int j) { return i * 8 + lane_index() % 4 * 2 + j % 2; }
};

/// A warp's [16, Columns] matrix of bf16, as operands A.
template <int Columns>
struct Operand {
  uint32_t squares[Columns / 16][4];

  Operand() = default;

  __device__ explicit Operand(const Accumulator<Columns>& sums) {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) {
      squares[i / 2][i % 2 * 2] = pack_bf16(sums.values[i][0], sums.values[i][1]);
      squares[i / 2][i % 2 * 2 + 1] = pack_bf16(sums.values[i][2], sums.values[i][3]);
    }
  }

  template <int Rows>
  __device__ Operand(const Tile<Rows, Columns>& tile, int first_row) {
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) tile.load_a(squares[i], first_row, i * 16);
  }
};

/// sum += a * tile[first_row : first_row + K]
template <int N, int K, int Rows>
__device__ void multiply(Accumulator<N>& sum, const Operand<K>& a, const Tile<Rows, N>& tile, int first_row = 0) {
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      uint32_t b[4];
      tile.load_b(b, first_row + k * 16, n * 16);
      mma_bf16(sum.values[2 * n], a.squares[k], b[0], b[1]);
      mma_bf16(sum.values[2 * n + 1], a.squares[k], b[2], b[3]);
    }
  }
}

/// sum += a * transpose(tile[first_row : first_row + N])
template <int N, int K, int Rows>
__device__ void multiply_transposed(Accumulator<N>& sum, const Operand<K>& a, const Tile<Rows, K>& tile,
                                    int first_row = 0) {
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      uint32_t b[4];
      tile.load_b_transposed(b, first_row + n * 16, k * 16);
      mma_bf16(sum.values[2 * n], a.squares[k], b[0], b[1]);
      mma_bf16(sum.values[2 * n + 1], a.squares[k], b[2], b[3]);
    }
  }
}

/// Over the four lanes that hold one row of an accumulator.
__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

}  // namespace blockdraft::kernels
