#include "train/pipeline/pipeline.h"

#include <ATen/Parallel.h>

#include "base/worker_threads.h"
#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

class Watchdog {
 public:
  explicit Watchdog(const PipelineState& workshop) : workshop_(workshop) {}

  /// Counts only the time that it saw pass, so a process that was suspended has not stalled.
  void check() {
    int64_t heartbeats = 0;
    for (const WorkerStatus& meter : workshop_.meters) heartbeats += meter.heartbeats;
    const double elapsed = std::min(now_seconds() - std::exchange(checked_at_, now_seconds()), 1.0);
    silent_seconds_ = std::exchange(heartbeats_, heartbeats) == heartbeats ? silent_seconds_ + elapsed : 0;
    if (silent_seconds_ < workshop_.schedule.settings.stall_timeout) return;

    std::vector<std::string> states;
    for (const WorkerReport& worker : workshop_.worker_reports()) {
      states.push_back(concat("the ", worker.role_name(), " worker on ", worker.device, " is ",
                              workshop_.meters[states.size()].doing.load()));
    }
    refuse("The run stalled: nothing happened for ", workshop_.schedule.settings.stall_timeout,
           " seconds (--stall-timeout), while ", join(states, "; "), ".");
  }

 private:
  const PipelineState& workshop_;
  int64_t heartbeats_ = 0;
  double checked_at_ = now_seconds();
  double silent_seconds_ = 0;
};

void attend(PipelineState& workshop) {
  Watchdog watchdog(workshop);
  while (workshop.drafters_done < workshop.assignment.drafters.size()) {
    if (const auto message = workshop.mail.pop_within(kPollInterval)) (*message)();
    if (workshop.listener.should_stop()) workshop.stop_wanted = true;
    watchdog.check();
  }
}

}  // namespace

std::string bottleneck(const std::vector<WorkerReport>& workers) {
  const auto mean_busy = [&](const WorkerReport& one) {
    double busy = 0;
    for (const WorkerReport& worker : workers) busy += worker.role == one.role ? worker.busy_seconds : 0;
    return busy / static_cast<double>(std::ranges::count(workers, one.role, &WorkerReport::role));
  };
  return std::ranges::max(workers, {}, mean_busy).role_name();
}

PipelineResult run_pipeline(const PipelineInputs& assignment, const PipelineCallbacks& listener) {
  const std::stop_source stop;
  PipelineState workshop(assignment, listener, stop.get_token());
  std::vector<std::function<void()>> threads;
  const auto add_workers = [&](size_t count, void (*run)(PipelineState&, int64_t)) {
    for (size_t index = 0; index < count; ++index) {
      threads.emplace_back([&workshop, run, index] {
        at::init_num_threads();
        run(workshop, static_cast<int64_t>(index));
      });
    }
  };
  add_workers(assignment.targets.size(), run_target_worker);
  add_workers(assignment.drafters.size(), run_drafter_worker);
  for (CheckpointWriter& saver : workshop.savers) threads.emplace_back([&saver] { saver.write_forever(); });

  WorkerThreads(stop).run(threads, [&] { attend(workshop); });
  workshop.outcome.workers = workshop.worker_reports();
  return std::move(workshop.outcome);
}

}  // namespace blockdraft
