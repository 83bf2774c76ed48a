// Stands in for src/kernels/common/wide_mma.cuh.
#pragma once

#include "kernels/common/warpgroup.cuh"

namespace blockdraft::kernels {

struct WideMma : WarpgroupMma {
  using Sums = Accumulator<256>;
};

}  // namespace blockdraft::kernels
