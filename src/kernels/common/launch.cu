#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

bool emulated() { return false; }

}  // namespace blockdraft::kernels
