// --extend: a run goes on with another length, from the optimizer's state that it has saved.
#pragma once

#include "train/config/run_config.h"
#include "train/run/run_folder.h"

namespace blockdraft {

/// `length` with what earlier extensions decided, which a run's record holds.
RunLength as_extended(RunLength length, const Json& record);

/// Makes the run in `folder`, whose newest checkpoint is of step `reached`, one of `length` with `identity`. Returns
/// the step from which it goes on: under wsd that before the decay, whose later checkpoints are deleted.
int64_t extend_run(RunFolder& folder, const RunConfig& config, const RunLength& length, const Json& identity,
                   int64_t reached, const std::function<void(const std::string&)>& warn);

}  // namespace blockdraft
