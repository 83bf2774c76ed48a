// The entries of summary.json.
#pragma once

#include "train/pipeline/pipeline.h"

namespace blockdraft {

/// Those that are known before the first step. `start` is the run's record, with the step that it resumes from.
Json first_summary(const TrainSettings& settings, const RunConfig& config, const Plan& plan, const Dataset& data,
                   const Json& start, const EvalSet& held_out);

/// Of the workers of the process `rank`.
Json describe_workers(const std::vector<WorkerReport>& workers, int64_t rank);

/// Those that the pipeline's end adds. `workers` has the `describe_workers` of each process.
Json describe_result(const PipelineResult& result, const Json& workers);

}  // namespace blockdraft
