// Stands in for src/kernels/common/early_launch.cuh. Emulated kernels run one after another.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

inline void allow_next_kernel() {}
inline void await_earlier_kernels() {}
inline void begin_in_turn() {}

template <class Kernel, class... Arguments>
void launch_early(Kernel kernel, dim3 grid, dim3 block, int shared_bytes, Stream stream,
                  const Arguments&... arguments) {
  launch(kernel, grid, block, shared_bytes, stream, arguments...);
}

}  // namespace blockdraft::kernels
