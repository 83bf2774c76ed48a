// The shapes that benchmarks run.
#pragma once

#include "train/config/run_config.h"

namespace blockdraft {

std::vector<std::string> workload_names();

/// A workload's target, drafter and micro-batch, with one micro-batch in a step. `settings` may override the last two.
Recipe workload_recipe(const std::string& name, const Json& settings = Json::object());

}  // namespace blockdraft
