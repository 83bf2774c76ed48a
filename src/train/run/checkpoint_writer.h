// Saves one drafter worker's state while training goes on.
#pragma once

#include "base/channel.h"
#include "base/device.h"
#include "train/run/checkpoint.h"

namespace blockdraft {

class CheckpointWriter {
 public:
  CheckpointWriter(const Checkpoints& checkpoints, int64_t keep, const std::stop_token& stop);

  // For the drafter worker.
  void allocate(const StatePart& state, at::Device device);
  /// Enqueues a copy to the host, after waiting until the previous copy is on disk.
  void snapshot(const StatePart& state, c10::Stream stream);
  void await_written();

  /// Lets the snapshot go to disk, as the checkpoint of `step`.
  void release(int64_t step) { released_.push(step); }

  /// The body of the thread that writes.
  [[noreturn]] void write_forever();

 private:
  const Checkpoints& checkpoints_;
  int64_t keep_;
  StatePart snapshot_;
  Event copied_;
  Channel<int64_t> released_;
  Channel<bool> idle_;  // holds a token while `snapshot_` is free
};

}  // namespace blockdraft
