// What `blockdraft plan` reports of a run that has not begun.
#pragma once

#include "train/plan/plan.h"

namespace blockdraft {

/// The plan of a new run on `machine`, with its "settings" as resolved. It reads only configs.
/// "longest_row" is as much of `longest_row` as fits. If the target is `served`, feature servers run it.
Json describe_plan(const TrainSettings& settings, const Machine& machine, int64_t longest_row = 0, bool served = false);

}  // namespace blockdraft
