// The product behind the emulator's MMAs that take both bf16 and FP8.
#pragma once

#include "kernels/common/square_ptx.cuh"
#include "kernels/common/tile.cuh"

namespace blockdraft::kernels {

/// sum += a * transpose(the first N rows of b)
template <int N, class Element, int Columns>
void add_product(Accumulator<Columns>& sum, const Operand<64>& a, const Tile<Columns, 64>& b) {
  const auto mma = std::is_same_v<Element, Fp8> ? mma_fp8 : mma_bf16;
  for (int k = 0; k < 4; ++k) {
    for (int n = 0; n < N / 16; ++n) {
      uint32_t right[4];
      b.load_b_transposed(right, n * 16, k * 16);
      mma(sum.values[2 * n], a.squares[k], right[0], right[1]);
      mma(sum.values[2 * n + 1], a.squares[k], right[2], right[3]);
    }
  }
}

}  // namespace blockdraft::kernels
