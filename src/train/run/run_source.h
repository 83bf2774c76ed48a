// Who runs a run's target: the engine itself, or feature servers, and what the run needs of those.
#pragma once

#include "features/server/checks.h"
#include "features/server/read_ahead.h"
#include "train/pipeline/pipeline.h"

namespace blockdraft {

/// If the target is `served`, the source takes its features from `rows`. Without those it can only describe itself.
std::unique_ptr<FeatureSource> open_source(const TrainSettings& settings, bool served, ReadAhead* rows = nullptr);

/// Null if `servers` is.
std::unique_ptr<ReadAhead> read_ahead_from(ServerClient* servers, const RunConfig& config);
/// Requests the pipeline's rows ahead of its target workers. With `cached`, a group of rows is requested only once.
void start_reading(ReadAhead& rows, const PipelineInputs& inputs, bool cached);

void require_servable_features(const ServerClient& servers, const RunConfig& config);
void require_servable_rows(const ServerClient& servers, int64_t longest_row, int64_t batch_tokens);

/// What run.json keeps of the servers' check.
Json record_of(const ServerFindings& findings, const ServerClient& servers, const RunConfig& config);

}  // namespace blockdraft
