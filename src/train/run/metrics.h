// metrics.jsonl: a line for each step and for each evaluation.
#pragma once

#include <fstream>

#include "train/pipeline/pipeline.h"

namespace blockdraft {

class MetricsLog {
 public:
  /// Drops the lines that a run which resumes after `step` will write again.
  MetricsLog(Path path, int64_t step, bool repeats_evaluation);

  // Each returns the line that it wrote.
  Json add_step(const StepReport& report, int64_t reserved_bytes);
  Json add_evaluation(int64_t step, const EvalResult& result);

  /// Over the whole run, resumed parts included.
  Json totals() const;
  /// The step of the last evaluation, or 0.
  int64_t last_evaluated() const { return evaluations_.empty() ? 0 : evaluations_.back()["step"].get<int64_t>(); }
  /// The line of each, with the "tokens" trained on until then.
  const std::vector<Json>& evaluations() const { return evaluations_; }

 private:
  Json append(Json line);
  void count(const Json& line);

  Path path_;
  std::ofstream file_;
  int64_t tokens_ = 0;
  double seconds_ = 0;
  int64_t skipped_steps_ = 0;
  std::vector<Json> evaluations_;
  Json initial_acceptance_length_;
  std::vector<WorkerReport> workers_;  // at the last step
};

}  // namespace blockdraft
