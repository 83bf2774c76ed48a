// rows -> target workers -> feature queue -> drafter workers -> reports. Training and benchmarks both run this.
#pragma once

#include "base/worker_threads.h"
#include "data/dataset.h"
#include "drafter/feature_scales.h"
#include "features/source.h"
#include "train/distributed/cluster.h"
#include "train/optim/optimizer.h"
#include "train/pipeline/evaluation.h"
#include "train/pipeline/schedule.h"
#include "train/pipeline/worker_status.h"
#include "train/plan/plan.h"

namespace blockdraft {

/// For benchmarks and tests. A training run leaves them as they are.
struct PipelineProbes {
  /// The target waits until the step before is done, so that a profile shows each kernel alone. One worker of each.
  bool take_turns = false;
  /// Workers on the CPU too keep to the few shapes that a GPU would capture.
  bool fixed_shapes = false;
  /// Called by each worker within each micro-batch, to add delays and faults.
  std::function<void(Role, int64_t worker, int64_t micro_batch)> on_micro_batch = [](Role, int64_t, int64_t) {};
};

struct PipelineInputs {
  const RunConfig& config;
  RunLength length;
  const Plan& plan;
  const Dataset& data;
  const EvalData& evaluation;
  const FeatureSource& source;              // loaded for these backends:
  std::vector<ops::SharedBackend> targets;  // one for each worker
  std::vector<ops::SharedBackend> drafters;
  Cuts cuts;

  FeatureScales feature_scales = FeatureScales();
  Cluster cluster;
  const Checkpoints* checkpoints = nullptr;  // without them nothing is saved
  int64_t resumed_from = 0;
  int64_t last_evaluated = 0;  // the step after which the run was last evaluated
  PipelineProbes probes;

  int64_t patience = 0;
  Gains gains;                               // up to `resumed_from`
  const Checkpoints* best_states = nullptr;  // takes the weights of each evaluation that beats all before it
  double score_to_beat = 0;                  // at first

  Schedule schedule() const {
    return {.config = config,
            .length = length,
            .resumed_from = resumed_from,
            .last_evaluated = last_evaluated,
            .drafters = cluster.size * std::ssize(drafters),
            .eval_batches = evaluation.held_out.size(),
            .final_eval_batches = evaluation.batches()};
  }
};

/// The role whose workers were busier on average.
std::string bottleneck(const std::vector<WorkerReport>& workers);

struct StepReport {
  int64_t step = 0;
  StepFigures figures;
  double learning_rate = 0;
  double seconds = 0;
  std::vector<WorkerReport> workers;  // of this process, since the first step
};

/// Called only on the thread that runs the pipeline, in the order of the steps. Any of them may throw to end the run.
struct PipelineCallbacks {
  /// Every worker is warm and waits to begin.
  std::function<void()> on_ready = [] {};
  std::function<void(const StepReport&)> on_step = [](const StepReport&) {};
  std::function<void(int64_t step, const EvalResult&)> on_evaluation = [](int64_t, const EvalResult&) {};
  /// The target's states are not finite on the row with this name. It is said each time that the row comes up.
  std::function<void(const std::string& row)> on_row_left_out = [](const std::string&) {};
  /// Asked several times a second. After a yes, all workers end one same step, save, and return.
  std::function<bool()> should_stop = [] { return false; };
  WorkerThreads::OnStuck on_stuck = WorkerThreads::print_to_stderr;
  std::function<void(const std::string&)> on_warning = [](const std::string&) {};
};

struct PipelineResult {
  int64_t last_step = 0;
  bool out_of_patience = false;
  bool used_graphs = false;
  int64_t shapes = 0;  // that were warmed up
  Buckets weights;     // for scaled features
  std::vector<WorkerReport> workers;
};

/// Throws the first error of any worker, once all have stopped.
PipelineResult run_pipeline(const PipelineInputs& inputs, const PipelineCallbacks& callbacks);

}  // namespace blockdraft
