// Stands in for src/kernels/hopper/ragged_mma.cuh.
#pragma once

#include "kernels/hopper/product.cuh"
#include "kernels/hopper/warpgroup.cuh"

namespace blockdraft::kernels {

struct RaggedMma : WarpgroupMma {
  static constexpr int kMaxColumns = 160;
  using Sums = Accumulator<kMaxColumns>;

  template <int N, class Element>
  static void add_transposed(Sums& sum, const Tile<64, 64>& a, const Tile<kMaxColumns, 64>& b) {
    add_product<N, Element>(sum, Operand<64>(a, first_row_of_warp() % 64), b);
  }
};

}  // namespace blockdraft::kernels
