// Squares: the 16 x 16 matrices that one warp holds in its registers.
#pragma once

#include "kernels/common/square_ptx.cuh"
#include "kernels/common/tile.cuh"

namespace blockdraft::kernels {

constexpr int kSquare = 16;
using Square = Accumulator<kSquare>;

/// Writes rows `begin` to `end` of a square, held as operand A, to global memory. `address(row, column)` gives the
/// place of four values, and is called for the skipped rows too. Neighbouring lanes swap halves first, so that each
/// store fills whole 32-byte sectors.
template <class Address>
__device__ void store_square(const uint32_t (&square)[4], Address address, int begin = 0, int end = kSquare) {
  const bool odd = lane_index() % 2 == 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t left = square[half];
    const uint32_t right = square[half + 2];
    const uint32_t traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
    const int row = Square::row(2 * half);
    store_if(begin <= row && row < end, address(row, Square::column(0, 0) + (odd ? 6 : 0)),
             {odd ? traded : left, odd ? right : traded});
  }
}

}  // namespace blockdraft::kernels
