// Trains a tiny random model through the real pipeline, with several workers and with one.
#pragma once

#include "base/device.h"
#include "tools/doctor/check.h"
#include "train/distributed/cluster.h"

namespace blockdraft::doctor {

/// Each of `workers`, in each process of `cluster`, runs a target and a drafter. The losses must fall, and match those
/// of the first alone. All must be devices of one kind, since the random weights depend on it.
Check check_training(const std::vector<at::Device>& workers, const Cluster& cluster = {});

}  // namespace blockdraft::doctor
