// Where the workers run and how their work is cut, decided from configs and free memory before any weight is read.
#pragma once

#include "ops/backend.h"
#include "train/config/run_config.h"
#include "train/plan/machine.h"

namespace blockdraft {

struct DevicePlan {
  at::Device device = at::kCPU;
  Card card;
  int64_t targets = 0;  // workers with a whole target
  int64_t drafters = 0;
  int64_t peak_bytes = 0;
  int64_t stages = 0;  // of cut targets

  /// The peak, and on a GPU what the driver takes beside it.
  int64_t needed_bytes() const;
  bool fits() const;
  /// Above 1 if it does not fit.
  double share_of_memory() const;
};

/// A target that is cut between its layers. Each of its workers takes one micro-batch at a time through all stages.
struct CutTarget {
  std::vector<at::Device> devices;
  std::vector<LayerRange> layers;  // for each of those
  int64_t workers = 0;
};

/// For one process.
struct Plan {
  std::vector<at::Device> target_devices;  // of each worker. Those of cut targets come last, with their first stage's
  std::vector<at::Device> drafter_devices;
  ops::Precision precision = ops::Precision::kFp32;  // of the drafter and of the features
  ops::Precision target_precision = ops::Precision::kFp32;
  int64_t chunk_anchors = 0;
  int64_t head_rows = 0;
  int64_t feature_buffers = 0;  // micro-batches that can wait for each drafter worker
  int64_t slots = 0;            // the released name of `feature_buffers`
  int64_t long_buffers = 0;     // the same as `feature_buffers`, for rows that are longer than a micro-batch

  // For the drafter worker that has most of Muon's work, and 0 with AdamW. They are kept since they are slow to find.
  int64_t muon_scratch_bytes = 0;
  double muon_flops = 0;

  std::vector<CutTarget> cut_targets;
  std::vector<DevicePlan> devices;
  double step_seconds = 0;  // an estimate
  std::vector<std::string> warnings;
  std::vector<std::string> remedies;  // if it does not fit, changes with which it would

  bool fits() const { return std::ranges::all_of(devices, &DevicePlan::fits); }
  /// How many workers have a whole target.
  int64_t whole_targets() const;
  /// Refuses with the remedies.
  void require_fit() const;
  Json to_json() const;
};

struct PlanInputs {
  TrainSettings settings;  // of which the plan reads the devices, precisions and chunk sizes
  RunConfig config;
  const FeatureSource& source;
  const Machine& machine;
  int64_t processes = 1;
  int64_t local_rank = 0;  // among the processes on this machine, which have equal shares of its GPUs
  int64_t local_processes = 1;
};

/// Puts a target and a drafter on every GPU if they fit, and otherwise takes the fastest split that does. If none
/// does, it cuts the target. Devices and chunk sizes that the settings name are kept.
Plan make_plan(const PlanInputs& inputs);

/// The longest row, of at most `wanted` tokens, with which the run fits. It is never below `batch_tokens`.
int64_t longest_row_that_fits(PlanInputs inputs, int64_t wanted);

/// Spells out in `settings` what was decided, for the run's records.
void write_back(const Plan& plan, TrainSettings& settings);

}  // namespace blockdraft
