// rows -> target workers -> conveyor -> drafter workers -> reports. Training and benchmarks both run this.
#pragma once

#include "data/dataset.h"
#include "data/tables.h"
#include "target/target.h"
#include "train/distributed/cluster.h"
#include "eval/eval_set.h"
#include "features/feature_cache.h"
#include "train/optim/optimizer.h"
#include "train/plan/plan.h"

namespace blockdraft {

enum class Role { kTarget, kDrafter };

struct TargetSeat {
  ops::SharedBackend backend;
  /// Writes what the drafter reads of a micro-batch, [tokens, Recipe::readout_width()]. It must be fit for a CUDA
  /// graph.
  std::function<void(const BatchTables&, const Tensor& features)> read_out;
};

struct DrafterSeat {
  ops::SharedBackend backend;
  Vocabulary vocabulary;
};

struct PipelineInputs {
  const Recipe& recipe;
  const Plan& plan;
  const Dataset& data;
  const Exam& exam;
  std::vector<TargetSeat> targets;
  std::vector<DrafterSeat> drafters;

  Cluster cluster;
  const Checkpoints* checkpoints = nullptr;  // without them nothing is saved
  int64_t resumed_from = 0;
  int64_t last_exam = 0;  // the step after which the run was last evaluated
  FeatureCache* feature_cache = nullptr;

  /// The target waits until the step before is done, so that a profile shows each kernel alone. One worker of each.
  bool take_turns = false;
  /// Workers on the CPU too keep to the few shapes that a GPU would capture.
  bool fixed_shapes = false;
  /// Called by a worker within each micro-batch. Tests and benchmarks add delays and faults here.
  std::function<void(Role, int64_t worker, int64_t micro_batch)> probe = [](Role, int64_t, int64_t) {};
};

struct WorkerReport {
  Role role = Role::kTarget;
  std::string device;
  int64_t micro_batches = 0;
  double busy_seconds = 0;
  double waiting_seconds = 0;

  std::string role_name() const { return role == Role::kTarget ? "target" : "drafter"; }
};

/// The role whose workers were busier on average.
std::string bottleneck(const std::vector<WorkerReport>& workers);

struct StepReport {
  int64_t step = 0;
  StepFigures figures;
  double learning_rate = 0;
  double seconds = 0;
  std::vector<WorkerReport> workers;  // of this process, since the start gate
};

/// Called only on the thread that runs the pipeline, in the order of the steps. Any of them may throw to end the run.
struct PipelineCallbacks {
  /// Every worker is warm and waits at the start gate.
  std::function<void()> on_ready = [] {};
  std::function<void(const StepReport&)> on_step = [](const StepReport&) {};
  std::function<void(int64_t step, const ExamResult&)> on_exam = [](int64_t, const ExamResult&) {};
  /// Asked several times a second. After a yes, all workers end one same step, save, and return.
  std::function<bool()> should_stop = [] { return false; };
};

struct PipelineResult {
  int64_t last_step = 0;
  bool used_graphs = false;
  int64_t shapes = 0;  // that were warmed up
  Buckets weights;
  std::vector<WorkerReport> workers;
};

/// Throws the first error of any worker, once all have stopped.
PipelineResult run_pipeline(const PipelineInputs& assignment, const PipelineCallbacks& listener);

}  // namespace blockdraft
