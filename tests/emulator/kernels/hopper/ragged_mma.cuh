// Stands in for src/kernels/hopper/ragged_mma.cuh.
#pragma once

#include "kernels/common/square_ptx.cuh"
#include "kernels/hopper/warpgroup.cuh"

namespace blockdraft::kernels {

struct RaggedMma : WarpgroupMma {
  static constexpr int kMaxColumns = 160;
  using Sums = Accumulator<kMaxColumns>;

  template <int N, class Element>
  static void add_transposed(Sums& sum, const Tile<64, 64>& a, const Tile<kMaxColumns, 64>& b) {
    const auto mma = std::is_same_v<Element, Fp8> ? mma_fp8 : mma_bf16;
    const Operand<64> left(a, first_row_of_warp() % 64);
    for (int k = 0; k < 4; ++k) {
      for (int n = 0; n < N / 16; ++n) {
        uint32_t right[4];
        b.load_b_transposed(right, n * 16, k * 16);
        mma(sum.values[2 * n], left.squares[k], right[0], right[1]);
        mma(sum.values[2 * n + 1], left.squares[k], right[2], right[3]);
      }
    }
  }
};

}  // namespace blockdraft::kernels
