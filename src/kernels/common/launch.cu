// Marks a build with real CUDA kernels. The tests' emulator defines `emulated` in place of this file.
#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

bool emulated() { return false; }

}  // namespace blockdraft::kernels
