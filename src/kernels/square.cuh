// A warp's 16 x 16 matrices.
#pragma once

#include "kernels/tile.cuh"

namespace blockdraft::kernels {

constexpr int kSquare = 16;
using Square = Accumulator<kSquare>;

/// Writes each row r from `begin` to `end`, in bf16, to row_start(r), which is asked about the other rows too.
/// Neighbouring lanes trade halves first, so that each store fills whole sectors of global memory.
template <class RowStart>
__device__ void store_rows(const Square& square, int begin, int end, RowStart row_start) {
  const Operand<kSquare> pairs(square);
  const bool odd = lane_index() % 2 == 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t left = pairs.squares[0][half];
    const uint32_t right = pairs.squares[0][half + 2];
    const uint32_t traded = __shfl_xor_sync(~0U, odd ? left : right, 1);
    const uint2 four{odd ? traded : left, odd ? right : traded};
    const int row = Square::row(2 * half);
    auto* destination = reinterpret_cast<uint2*>(row_start(row) + Square::column(0, 0) + (odd ? 6 : 0));
    if (begin <= row && row < end) *destination = four;
  }
}

}  // namespace blockdraft::kernels
