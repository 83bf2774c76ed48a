// Which GPUs the kernels of this build run on. Architectures are compute capabilities times ten: 90 is Hopper.
#pragma once

#include <vector>

#include "base/device.h"

namespace blockdraft::ops {

std::vector<int> built_architectures();

/// Refuses a GPU that runs the machine code of none of `architectures`.
void require_kernels_for(const DeviceInfo& gpu, const std::vector<int>& architectures);

}  // namespace blockdraft::ops
