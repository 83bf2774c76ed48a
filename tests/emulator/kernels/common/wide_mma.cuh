// Stands in for src/kernels/common/wide_mma.cuh.
#pragma once

#include "kernels/common/warpgroup.cuh"

namespace blockdraft::kernels {

struct WideMma : WarpgroupMma {
  using Sums = Accumulator<256>;

  template <class Element>
  static void multiply_transposed(Sums& sum, const Tile<128, 64>& a, const Tile<256, 64>& b, bool accumulate) {
    if (!accumulate) sum = {};
    add_rows_transposed<256, Element>(sum, Operand<64>(a, first_row_of_warp()), b);
  }
};

}  // namespace blockdraft::kernels
