// A warp's 16 x 16 matrices.
#pragma once

#include "kernels/common/square_ptx.cuh"
#include "kernels/common/tile.cuh"

namespace blockdraft::kernels {

constexpr int kSquare = 16;
using Square = Accumulator<kSquare>;

/// Writes rows `begin` to `end` of an operand A to global memory, four values at each address(row, column), which is
/// asked about the other rows too. Neighbouring lanes trade halves first, so that each store fills whole sectors.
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
