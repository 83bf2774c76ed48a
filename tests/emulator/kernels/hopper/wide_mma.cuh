// Stands in for src/kernels/hopper/wide_mma.cuh.
#pragma once

#include "kernels/hopper/warpgroup.cuh"

namespace blockdraft::kernels {

struct WideMma : WarpgroupMma {
  using Sums = Accumulator<256>;
  static constexpr int kDepth = 64;
};

}  // namespace blockdraft::kernels
