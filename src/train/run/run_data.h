// How a run takes its rows: how long they may be, and which are held out. Both are decided once, and then recorded.
#pragma once

#include "data/dataset.h"
#include "train/distributed/cluster.h"
#include "train/plan/plan.h"

namespace blockdraft {

/// The most tokens of a row that are trained on, and that are evaluated on.
struct RowLimits {
  int64_t training = 0;
  int64_t evaluation = 0;
  int64_t tree = 0;  // the same for rows that share a prefix, together; 0 if each pays for its own

  /// A run keeps the limits that it began with, which in the first release were `batch_tokens`.
  static RowLimits recorded(const Json& record, int64_t batch_tokens);
  /// For a new run: `max_length`, or as much of the data's longest row and largest tree as fits in every process.
  static RowLimits fitting(const PlanInputs& inputs, const Cluster& cluster, int64_t longest_row,
                           const SharedPrefixes& prefixes, int64_t max_length);

  Json to_json() const { return {{"training", training}, {"evaluation", evaluation}, {"tree", tree}}; }
};

/// With no rows held out.
DatasetSettings dataset_settings(const RunConfig& config, int64_t row_limit);

/// `record` is the run's. Its split applies only to other data than it was drawn from: the same data gives it again.
Dataset open_data(TokenRows rows, const DatasetSettings& settings, const RunConfig& config, const Json& record);

}  // namespace blockdraft
