// Saves one drafter worker's state while training goes on.
#pragma once

#include "base/channel.h"
#include "base/device.h"
#include "train/checkpoint/checkpoint.h"

namespace blockdraft {

/// Where a snapshot goes.
struct Saving {
  int64_t step = 0;
  bool as_checkpoint = true;
  int64_t spared = -1;                       // the step whose checkpoint is not pruned
  const Checkpoints* best_states = nullptr;  // takes the master weights alone
};

class CheckpointWriter {
 public:
  CheckpointWriter(const Checkpoints& checkpoints, int64_t keep, const std::stop_token& stop);

  // For the drafter worker.
  void allocate(const StatePart& state, at::Device device);
  /// Enqueues a copy to the host, after waiting until the previous copy is on disk.
  void snapshot(const StatePart& state, c10::Stream stream);
  void await_written();

  /// Lets the snapshot go to disk.
  void release(const Saving& saving) { released_.push(saving); }

  /// The body of the thread that writes.
  [[noreturn]] void write_forever();

 private:
  const Checkpoints& checkpoints_;
  int64_t keep_;
  StatePart snapshot_;
  Event copied_;
  Channel<Saving> released_;
  Channel<bool> idle_;  // holds a token while `snapshot_` is free
};

}  // namespace blockdraft
