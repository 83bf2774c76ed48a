// Stands in for src/kernels/common/wide_mma.cuh.
#pragma once

#include "kernels/common/warpgroup.cuh"

namespace blockdraft::kernels {

struct WideMma : WarpgroupMma {
  using Sums = Accumulator<256>;

  static void multiply_step(Sums& sum, const Tile<128, 64>& a, const Tile<256, 64>& b, bool accumulate) {
    if (!accumulate) sum = {};
    add_transposed(sum, a, b);
  }
};

}  // namespace blockdraft::kernels
