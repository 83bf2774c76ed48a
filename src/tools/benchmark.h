// Times a workload, with random weights and tokens, through the pipeline that training runs.
#pragma once

#include "base/worker_threads.h"
#include "tools/workloads.h"
#include "train/run/backends.h"

namespace blockdraft {

struct BenchmarkOptions {
  bool with_target = true;     // without it the drafter learns from noise
  bool mixed_lengths = false;  // chats of many lengths, in place of one row with every token trained
  int64_t row_tokens = 0;      // of a row that is longer than a micro-batch, in place of either
  int64_t trained_tokens = 0;  // at the end of that row
};

class Benchmark {
 public:
  Benchmark(const Workload& workload, const BenchmarkOptions& options);
  Benchmark(const Benchmark&) = delete;
  Benchmark& operator=(const Benchmark&) = delete;

  const Plan& plan() const { return plan_; }

  /// The clock runs from the call of `on_ready`, when every worker is warm, to the end of the last update, so it covers
  /// every pass of both models. Refuses to time an op that fell back to its reference implementation on a GPU.
  Json run(int64_t steps, bool take_turns, const std::function<void()>& on_ready,
           const WorkerThreads::OnStuck& on_stuck = WorkerThreads::print_to_stderr);

  /// The FLOP/s of large GEMMs on the first drafter worker's device, each sustained for `seconds`: in the run's
  /// precision, and without FP8, which attention does not use.
  std::pair<double, double> ceilings(double seconds) const;

 private:
  TrainSettings settings_;
  BenchmarkOptions options_;
  RunConfig config_;
  std::unique_ptr<FeatureSource> source_;
  Plan plan_;
  Backends backends_;
};

}  // namespace blockdraft
