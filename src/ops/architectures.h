// Which GPUs the kernels of this build run on. Architectures are compute capabilities times ten: 90 is Hopper.
#pragma once

#include <vector>

#include "base/device.h"

namespace blockdraft::ops {

std::vector<int> built_architectures();

/// Refuses a GPU that runs the machine code of none of `architectures`.
void require_kernels_for(const DeviceInfo& gpu, const std::vector<int>& architectures);
/// Refuses a GPU with FP8 that would run the machine code of an earlier one, in which the FP8 GEMM traps.
void require_fp8_kernels_for(const DeviceInfo& gpu, const std::vector<int>& architectures);

}  // namespace blockdraft::ops
