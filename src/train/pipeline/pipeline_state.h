// What the threads of a running pipeline share.
#pragma once

#include "base/transfer.h"
#include "train/checkpoint/checkpoint_writer.h"
#include "train/pipeline/feature_queue.h"
#include "train/pipeline/pipeline.h"
#include "train/pipeline/start_up.h"
#include "train/plan/shapes.h"

namespace blockdraft {

/// What belongs to the thread that called `run_pipeline`. Workers reach it only through `PipelineState::post`.
struct CallerState {
  const PipelineCallbacks& callbacks;
  PipelineResult result;
  size_t drafters_done = 0;
  double started_at = 0;
};

/// Every public member is constant, or safe to use from any thread.
class PipelineState {
 public:
  using Message = std::function<void(CallerState&)>;

  PipelineState(const PipelineInputs& inputs, const std::stop_token& stop);

  /// Has the caller's thread run `message`, after all that were posted before it.
  void post(Message message) { messages_.push(std::move(message)); }
  std::optional<Message> next_message(std::chrono::milliseconds patience) { return messages_.pop_within(patience); }

  /// Returns when every worker is warm, and `on_ready` has been called.
  void warm_up_and_start(WorkerStatus& status, const ops::Backend& backend, const WarmUp& work);

  /// Whether features go from one to the other through pinned host memory.
  bool stages(at::Device from, at::Device to) const;
  std::vector<WorkerReport> worker_reports(double started_at) const;

  const PipelineInputs& inputs;
  const Schedule schedule;
  const BatchShape capacity;
  const Shapes shapes;
  const PeerLinks links;

  StartUp start_up;
  FeatureQueue feature_queue;
  ThreadExchangeGroup drafter_group;
  std::deque<CheckpointWriter> checkpoint_writers;  // one for each drafter worker, if there are checkpoints
  std::deque<WorkerStatus> statuses;                // of the target workers, then of the drafter workers
  std::atomic<bool> stop_wanted = false;

 private:
  void allocate_feature_buffers(const ops::Backend& drafter);

  Channel<Message> messages_;
};

void run_target_worker(PipelineState& state, int64_t index);
void run_drafter_worker(PipelineState& state, int64_t index);

/// Runs a worker on a stream of its own. Even after an error it waits for the device, so no buffer is freed while in
/// use. Workers end one at a time, because torch's graphs must not be destroyed on two threads at once.
template <class Worker>
void run_worker(PipelineState& state, int64_t index, at::Device device) {
  const c10::StreamGuard guard(new_stream(device));
  std::unique_lock alone(state.start_up.exclusive(), std::defer_lock);
  Worker worker(state, index);
  std::exception_ptr error;
  try {
    worker.run();
  } catch (...) {
    error = std::current_exception();
  }
  alone.lock();
  synchronize_device(device);
  if (error) std::rethrow_exception(error);
}

}  // namespace blockdraft
