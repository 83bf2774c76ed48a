// Checks and times what moves between workers.
#pragma once

#include "base/multi_device/peer_links.h"
#include "tools/doctor/check.h"

namespace blockdraft::doctor {

struct LinkCheck {
  Check check;
  double bytes_per_second = 0;  // by the route that training would take
};

/// It fails if the direct route does, although training would then go through the host.
LinkCheck check_link(at::Device from, at::Device to, const DirectCopy& copy = copy_on);

/// Sums and gathers a pattern among threads, one for each of `workers`.
Check check_thread_exchange(const std::vector<at::Device>& workers, bool host_staging);
/// The same among processes. All of them must call it.
Check check_process_exchange(at::Device device, const std::string& process_group);

}  // namespace blockdraft::doctor
