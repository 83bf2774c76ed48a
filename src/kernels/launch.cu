#include "kernels/launch.cuh"

namespace blockdraft::kernels {

bool emulated() { return false; }

}  // namespace blockdraft::kernels
