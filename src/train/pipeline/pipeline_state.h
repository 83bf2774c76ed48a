// What the threads of a running pipeline share.
#pragma once

#include <atomic>

#include "base/graph.h"
#include "base/transfer.h"
#include "train/pipeline/feature_queue.h"
#include "train/pipeline/pipeline.h"
#include "train/run/checkpoint_writer.h"
#include "train/plan/shapes.h"

namespace blockdraft {

/// One worker writes it, and anyone reads it.
struct WorkerStatus {
  WorkerStatus(Role role, at::Device device) : role(role), device(device) {}

  /// Also shows the watchdog that the worker lives.
  void now(const char* activity) {
    doing = activity;
    ++heartbeats;
  }

  const Role role;
  const at::Device device;
  std::atomic<const char*> doing = "starting";
  std::atomic<int64_t> heartbeats = 0;
  std::atomic<int64_t> micro_batches = 0;
  std::atomic<double> busy_seconds = 0;
};

/// What a worker does before the start gate, each on its own thread.
struct WarmUp {
  std::vector<BatchShape> shapes;              // for each of which the next two are called
  std::function<void(const BatchShape&)> run;  // on padding, which tunes kernels and sets libraries up
  std::function<void(const BatchShape&, GraphPool)> capture;
  std::function<void()> rehearse = [] {};  // a whole step with the others, which reserves the last of the memory
};

class PipelineState {
 public:
  PipelineState(const PipelineInputs& assignment, const PipelineCallbacks& listener, const std::stop_token& stop);

  /// Whether taps go from one to the other through pinned host memory.
  bool stages(at::Device from, at::Device to) const;

  /// Returns when every worker has done all three stages, and the listener has heard of it.
  void pass_start_gate(WorkerStatus& meter, const ops::Backend& backend, const WarmUp& warm_up);

  std::vector<WorkerReport> worker_reports() const;

  const PipelineInputs& assignment;
  const PipelineCallbacks& listener;  // only for closures in `mail`
  const Schedule schedule;
  const BatchShape capacity;
  const Shapes shapes;

  FeatureQueue conveyor;
  ThreadExchangeGroup drafter_group;
  std::deque<CheckpointWriter> savers;             // one for each drafter worker, if there are checkpoints
  std::deque<WorkerStatus> meters;             // of the target workers, then of the drafter workers
  Channel<std::function<void()>> mail;  // run in order by the pipeline's own thread
  std::atomic<bool> stop_wanted = false;
  std::mutex turn;  // held by the one worker that warms up or ends

  // Only the pipeline's own thread touches these.
  PipelineResult outcome;
  size_t drafters_done = 0;

 private:
  void furnish_lane(const ops::Backend& backend);

  std::atomic<bool> all_captured_ = true;
  Barrier between_stages_;
  Barrier start_gate_;  // the pipeline's own thread is a party too
  double started_at_ = 0;
};

void run_target_worker(PipelineState& workshop, int64_t index);
void run_drafter_worker(PipelineState& workshop, int64_t index);

/// Runs a worker on a stream of its own. Even after an error it waits for the device, so no buffer is freed while in
/// use. It ends in its turn, because torch's graphs must not be destroyed on two threads at once.
template <class Worker>
void run_worker(PipelineState& workshop, int64_t index, at::Device device) {
  const c10::StreamGuard guard(new_stream(device));
  std::unique_lock turn(workshop.turn, std::defer_lock);
  Worker worker(workshop, index);
  std::exception_ptr error;
  try {
    worker.run();
  } catch (...) {
    error = std::current_exception();
  }
  turn.lock();
  synchronize_device(device);
  if (error) std::rethrow_exception(error);
}

}  // namespace blockdraft
