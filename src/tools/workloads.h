// The shapes that benchmarks run.
#pragma once

#include "target/config.h"
#include "train/config/settings.h"

namespace blockdraft {

struct Workload {
  TargetConfig target;
  TrainSettings settings;
  std::vector<std::string> warnings;
};

std::vector<std::string> workload_names();

/// A workload's target, drafter and micro-batch, with one micro-batch in a step. `settings` may override the last two.
/// `name` may also be a model's folder, of which only the config is read.
Workload find_workload(const std::string& name, const Json& settings = Json::object());

}  // namespace blockdraft
