// Runs every op on a device, against its reference implementation in fp32 on the CPU.
#pragma once

#include "base/device.h"
#include "base/progress.h"
#include "tools/doctor/check.h"

namespace blockdraft::doctor {

/// One check for each op that the device can run. The CPU has no kernels, so there it tests the ops in bf16 and FP8.
Checks check_ops(at::Device device, const Progress& progress = no_progress);

}  // namespace blockdraft::doctor
