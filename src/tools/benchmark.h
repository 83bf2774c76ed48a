// Times a workload, with random weights and tokens, through the pipeline that training runs.
#pragma once

#include "train/run/devices.h"

namespace blockdraft {

struct BenchmarkOptions {
  bool with_target = true;     // without it the drafter learns from noise
  bool mixed_lengths = false;  // chats of many lengths, in place of one row with every token trained
};

class Benchmark {
 public:
  Benchmark(Recipe recipe, const BenchmarkOptions& options);
  Benchmark(const Benchmark&) = delete;
  Benchmark& operator=(const Benchmark&) = delete;

  const Plan& plan() const { return plan_; }

  /// The clock runs from the start gate, where `on_ready` is called, to the end of the last update, so it covers every
  /// pass of both models. Refuses to time an op that fell back to its twin on a GPU.
  Json run(int64_t steps, bool take_turns, const std::function<void()>& on_ready);

  /// The FLOP/s of large products on the first drafter worker's device, each sustained for `seconds`: in the run's
  /// precision, and without FP8, which attention does not use.
  std::pair<double, double> ceilings(double seconds) const;

 private:
  Recipe recipe_;
  BenchmarkOptions options_;
  Plan plan_;
  Models models_;
};

}  // namespace blockdraft
