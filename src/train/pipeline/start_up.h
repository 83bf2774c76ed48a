// Brings every worker to its first step with its kernels tuned, its graphs captured and its memory reserved.
#pragma once

#include <atomic>
#include <optional>

#include "base/channel.h"
#include "base/graph.h"
#include "data/tables.h"
#include "target/stage.h"
#include "train/pipeline/worker_status.h"

namespace blockdraft {

/// What one worker does before the first step, on its own thread.
struct WarmUp {
  std::vector<BatchShape> shapes;              // for each of which the next two are called
  std::function<void(const BatchShape&)> run;  // on padding, which tunes kernels and sets libraries up
  std::function<void(const BatchShape&, GraphPool)> capture;
  std::function<void()> dry_step = [] {};        // a whole step with the others, which reserves the last of the memory
  std::vector<ops::SharedBackend> later_stages;  // of a cut target, on which `run` works too
};

class StartUp {
 public:
  StartUp(size_t workers, bool graphs, const std::stop_token& stop)
      : graphs_(graphs), between_stages_(workers, stop), start_(workers + 1, stop) {}

  /// Returns when every worker has warmed up. A worker captures graphs if its own ops allow that, but never at
  /// `long_shape`.
  void warm_up(WorkerStatus& status, const ops::Backend& backend, const WarmUp& work,
               const std::optional<BatchShape>& long_shape);
  bool all_captured() const { return all_captured_; }

  /// Returns when every worker and the pipeline's own thread have called it.
  void await_start() { start_.arrive_and_wait(); }

  /// Held by the one worker that warms up or ends.
  std::mutex& exclusive() { return exclusive_; }

 private:
  bool graphs_;
  std::atomic<bool> all_captured_ = true;
  std::mutex exclusive_;
  Barrier between_stages_;
  Barrier start_;
};

}  // namespace blockdraft
