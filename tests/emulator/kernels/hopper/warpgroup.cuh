// Stands in for src/kernels/hopper/warpgroup.cuh. A Hopper kernel keeps its own tiling here, but not its instructions.
#pragma once

#include "kernels/common/mma.cuh"

namespace blockdraft::kernels {

inline int warpgroup_index() { return threadIdx.x / 128; }
inline void publish_to_warpgroups() {}

template <int Registers>
void give_up_registers() {}

template <int Registers>
void take_registers() {}

struct WarpgroupMma : WarpMma {};

}  // namespace blockdraft::kernels
