// Tests a machine with the code that training runs. A check that fails does not stop the others.
#pragma once

#include "base/files.h"
#include "base/multi_device/peer_links.h"
#include "base/progress.h"
#include "tools/doctor/check.h"

namespace blockdraft::doctor {

struct Options {
  std::vector<at::Device> devices;   // at least one
  Path folder;                       // whose file system is tried
  std::optional<Path> cache_folder;  // takes the measured rates
  Progress progress = no_progress;
  DirectCopy copy = copy_on;
};

/// All that one process can check. On a single device, two workers share it.
Checks check_machine(const Options& options);

}  // namespace blockdraft::doctor
