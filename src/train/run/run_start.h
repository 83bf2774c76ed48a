// Where a run starts, and what it keeps from the record in its folder.
#pragma once

#include "data/dataset.h"
#include "train/plan/plan.h"
#include "train/run/run_folder.h"

namespace blockdraft {

using Warn = std::function<void(const std::string&)>;

/// A run keeps the defaults that it began with, also on another kind of device or under another version.
TrainSettings with_recorded_defaults(TrainSettings settings, const Json& record);

/// This one, with the rates that `doctor` has measured. Local SGD goes without them, since its result depends on the
/// split, which they could change before it resumes.
Machine machine_for(const TrainSettings& settings);

/// Chunk sizes decide the order of sums, so a run keeps those that it had while they fit.
Plan resumed_plan(const PlanInputs& inputs, const Json& record);

/// Returns step 0. An earlier attempt saved no checkpoint, and its settings may have been others.
int64_t begin_run(RunFolder& folder, const RunConfig& config, bool extends, const Warn& warn);

/// Returns the step after which the run goes on. Refuses an `identity` that is not the recorded one, or an extension of
/// it.
int64_t resume_run(RunFolder& folder, const RunConfig& config, const RunLength& length, const Dataset& data,
                   const Json& identity, bool extends, const Warn& warn);

}  // namespace blockdraft
