// Stands in for src/kernels/hopper/wide_mma.cuh.
#pragma once

#include "kernels/hopper/product.cuh"
#include "kernels/hopper/warpgroup.cuh"

namespace blockdraft::kernels {

struct WideMma : WarpgroupMma {
  using Sums = Accumulator<256>;
  static constexpr int kDepth = 64;

  template <class Element>
  static void add_transposed(Sums& sum, const Tile<128, kDepth>& a, const Tile<256, kDepth>& b) {
    add_product<256, Element>(sum, Operand<kDepth>(a, first_row_of_warp()), b);
  }
};

}  // namespace blockdraft::kernels
