#include "train/pipeline/pipeline.h"

#include <ATen/Parallel.h>

#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

class Watchdog {
 public:
  explicit Watchdog(const PipelineState& state) : state_(state) {}

  /// Counts only the time that it saw pass, so a process that was suspended has not stalled.
  void check() {
    int64_t heartbeats = 0;
    for (const WorkerStatus& status : state_.statuses) heartbeats += status.heartbeats;
    const double elapsed = std::min(now_seconds() - std::exchange(checked_at_, now_seconds()), 1.0);
    silent_seconds_ = std::exchange(heartbeats_, heartbeats) == heartbeats ? silent_seconds_ + elapsed : 0;
    if (silent_seconds_ < state_.inputs.config.pipeline.stall_timeout) return;

    std::vector<std::string> states;
    for (const WorkerReport& worker : state_.worker_reports(0)) {
      states.push_back(concat("the ", worker.role_name(), " worker on ", worker.device, " is ",
                              state_.statuses[states.size()].activity.load()));
    }
    refuse("The run stalled: nothing happened for ", state_.inputs.config.pipeline.stall_timeout,
           " seconds (--stall-timeout), while ", join(states, "; "), ".");
  }

 private:
  const PipelineState& state_;
  int64_t heartbeats_ = 0;
  double checked_at_ = now_seconds();
  double silent_seconds_ = 0;
};

/// The caller's part: it runs the workers' messages, passes a request to stop on, and watches for a stall.
void supervise(PipelineState& state, CallerState& caller) {
  Watchdog watchdog(state);
  while (caller.drafters_done < state.inputs.drafters.size()) {
    if (const auto message = state.next_message(kPollInterval)) (*message)(caller);
    if (caller.callbacks.should_stop()) state.stop_wanted = true;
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

PipelineResult run_pipeline(const PipelineInputs& inputs, const PipelineCallbacks& callbacks) {
  const std::stop_source stop;
  PipelineState state(inputs, stop.get_token());
  CallerState caller{callbacks};
  std::vector<std::function<void()>> threads;
  const auto add_workers = [&](size_t count, void (*run)(PipelineState&, int64_t)) {
    for (size_t index = 0; index < count; ++index) {
      threads.emplace_back([&state, run, index] {
        at::init_num_threads();
        run(state, static_cast<int64_t>(index));
      });
    }
  };
  add_workers(inputs.targets.size(), run_target_worker);
  add_workers(inputs.drafters.size(), run_drafter_worker);
  for (CheckpointWriter& writer : state.checkpoint_writers) threads.emplace_back([&writer] { writer.write_forever(); });

  WorkerThreads(stop, callbacks.on_stuck).run(threads, [&] { supervise(state, caller); });
  caller.result.workers = state.worker_reports(caller.started_at);
  return std::move(caller.result);
}

}  // namespace blockdraft
