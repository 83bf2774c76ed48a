// The outcome of one test of the machine.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace blockdraft::doctor {

struct Check {
  std::string name;
  bool passed = false;
  std::string detail;  // what was measured, or what went wrong
  std::string group;   // the checks of a group that pass are shown as one line
};
using Checks = std::vector<Check>;

/// `work` returns the detail, and fails by throwing.
Check run_check(std::string name, const std::function<std::string()>& work);

std::string gigabytes_per_second(double bytes_per_second);

}  // namespace blockdraft::doctor
