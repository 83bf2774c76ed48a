// What happens in each step, and on which drafter worker. Every thread of every process works it out for itself.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "train/config/settings.h"

namespace blockdraft {

/// One pass of the target, for one drafter worker.
struct Job {
  enum Kind { kLesson, kExam };
  Kind kind = kLesson;
  int64_t index = 0;  // of the micro-batch, or of the evaluation's batch
  int64_t owner = 0;
};

/// Steps count from 1. The settings must be fully resolved.
struct Schedule {
  const TrainSettings& settings;
  int64_t resumed_from = 0;
  int64_t last_exam = 0;  // before the resume; a stop leaves out its own step's, which is then made up
  int64_t drafters = 1;   // in all processes
  int64_t exam_batches = 0;
  int64_t final_exam_batches = 0;

  int64_t steps() const { return *settings.steps; }

  double learning_rate(int64_t step) const {
    const auto rising = static_cast<int64_t>(settings.warmup * static_cast<double>(steps()));
    if (step <= rising) return settings.lr * static_cast<double>(step) / static_cast<double>(rising);
    const double fallen = static_cast<double>(step - 1 - rising) / static_cast<double>(steps() - rising);
    return settings.lr * (1 + std::cos(std::numbers::pi * fallen)) / 2;
  }

  bool saves_after(int64_t step) const { return is_due(step, *settings.save_every); }
  bool averages_after(int64_t step) const { return settings.sync_every > 1 && is_due(step, settings.sync_every); }

  std::vector<Job> lessons(int64_t step) const {
    const int64_t count = step == resumed_from ? 0 : *settings.accumulate;
    return deal(Job::kLesson, (step - 1) * count, count);
  }

  std::vector<Job> exams_after(int64_t step) const {
    if (step == steps()) return deal(Job::kExam, 0, final_exam_batches);
    const bool due = step == 0 || (step > last_exam && is_due(step, *settings.eval_every));
    return deal(Job::kExam, 0, due ? exam_batches : 0);
  }

 private:
  bool is_due(int64_t step, int64_t interval) const {
    return step == steps() || (interval > 0 && step % interval == 0);
  }

  std::vector<Job> deal(Job::Kind kind, int64_t first, int64_t count) const {
    std::vector<Job> jobs;
    jobs.reserve(count);
    for (int64_t index = first; index < first + count; ++index) jobs.push_back({kind, index, index % drafters});
    return jobs;
  }
};

}  // namespace blockdraft
