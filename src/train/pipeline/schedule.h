// What happens in each step, and on which drafter worker. Every thread of every process works it out for itself.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "train/config/run_config.h"

namespace blockdraft {

/// One pass of the target, for one drafter worker.
struct Task {
  enum Kind { kTrain, kEvaluate };
  Kind kind = kTrain;
  int64_t index = 0;  // of the micro-batch, or of the evaluation's batch
  int64_t owner = 0;  // the drafter worker's rank
};

/// Steps count from 1.
struct Schedule {
  static constexpr double kDecayShare = 0.3;  // of the steps after the warm-up, under wsd

  const RunConfig& config;
  RunLength length;
  int64_t resumed_from = 0;
  int64_t last_evaluated = 0;  // before the resume. A run that stops skips that step's evaluation, and does it now
  int64_t drafters = 1;        // in all processes
  int64_t eval_batches = 0;
  int64_t final_eval_batches = 0;

  int64_t steps() const { return length.steps; }

  int64_t warmup_steps() const {
    if (length.extended_after > 0) return length.kept_warmup;
    return static_cast<int64_t>(config.optimizer.warmup * static_cast<double>(steps()));
  }

  int64_t ramp_steps() const { return std::max(length.kept_ramp, warmup_steps()); }

  /// A run that was shortened during its warm-up goes on rising as it did, until it meets its decay.
  double learning_rate(int64_t step) const {
    if (step > ramp_steps()) return rate_without_ramp(step);
    const double ramp = config.optimizer.lr * static_cast<double>(step) / static_cast<double>(ramp_steps());
    return step <= warmup_steps() ? ramp : std::min(ramp, rate_without_ramp(step));
  }

  /// For a step after the warm-up.
  double rate_without_ramp(int64_t step) const {
    const OptimizerConfig& optimizer = config.optimizer;
    const int64_t rising = warmup_steps();
    const double done = static_cast<double>(step - 1 - rising) / static_cast<double>(steps() - rising);
    if (optimizer.schedule == OptimizerConfig::kCosine)
      return optimizer.lr * (1 + std::cos(std::numbers::pi * done)) / 2;
    if (optimizer.schedule == OptimizerConfig::kConstant) return optimizer.lr;
    // A run that was shortened may have fewer steps left than a whole decay takes.
    const double left = static_cast<double>(steps() - std::max(length.extended_after, rising));
    const double share = std::min(kDecayShare, left / static_cast<double>(steps() - rising));
    return optimizer.lr * std::min((1 - done) / share, 1.0);
  }

  /// Under wsd the last step at the full rate, from whose checkpoint --extend goes on. Otherwise 0.
  int64_t last_before_decay() const {
    if (config.optimizer.schedule != OptimizerConfig::kWarmupStableDecay) return 0;
    const auto decaying = static_cast<int64_t>(kDecayShare * static_cast<double>(steps() - warmup_steps()));
    int64_t step = std::max({steps() - decaying - 1, warmup_steps(), length.extended_after});
    while (step < steps() && rate_without_ramp(step + 1) == config.optimizer.lr) ++step;
    return step;
  }

  bool saves_after(int64_t step) const { return is_due(step, length.save_every) || step == last_before_decay(); }
  bool averages_after(int64_t step) const {
    return config.optimizer.local_sgd() && is_due(step, config.optimizer.sync_every);
  }

  std::vector<Task> training_tasks(int64_t step) const {
    const int64_t count = step == resumed_from ? 0 : config.accumulate;
    return assign(Task::kTrain, (step - 1) * count, count);
  }

  std::vector<Task> evaluation_tasks_after(int64_t step) const {
    if (step == steps()) return assign(Task::kEvaluate, 0, final_eval_batches);
    const bool due = step == 0 || (step > last_evaluated && is_due(step, length.eval_every));
    return assign(Task::kEvaluate, 0, due ? eval_batches : 0);
  }

 private:
  bool is_due(int64_t step, int64_t interval) const {
    return step == steps() || (interval > 0 && step % interval == 0);
  }

  std::vector<Task> assign(Task::Kind kind, int64_t first, int64_t count) const {
    std::vector<Task> tasks;
    tasks.reserve(count);
    for (int64_t index = first; index < first + count; ++index) tasks.push_back({kind, index, index % drafters});
    return tasks;
  }
};

}  // namespace blockdraft
