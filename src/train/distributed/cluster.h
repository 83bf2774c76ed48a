#pragma once

#include <functional>
#include <string>

#include "base/json.h"

namespace blockdraft {

/// The processes of one run. The default is a process alone.
struct Cluster {
  int64_t rank = 0;
  int64_t size = 1;
  std::string process_group;  // the name under which c10d knows it
  /// Waits for every process, and returns the array of their values.
  std::function<Json(const Json&)> gather = [](const Json& own) { return Json::array({own}); };
  int64_t local_rank = 0;  // among the processes on this machine
  int64_t local_size = 1;

  /// The first process alone writes the run's logs and results.
  bool leads() const { return rank == 0; }
};

}  // namespace blockdraft
