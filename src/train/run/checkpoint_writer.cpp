#include "train/run/checkpoint_writer.h"

#include "base/transfer.h"

namespace blockdraft {

CheckpointWriter::CheckpointWriter(const Checkpoints& checkpoints, int64_t keep, const std::stop_token& stop)
    : checkpoints_(checkpoints), keep_(keep), released_(1, stop), idle_(1, stop) {}

void CheckpointWriter::allocate(const StatePart& state, at::Device device) {
  snapshot_ = state;
  for (auto& [name, tensor] : snapshot_.tensors) tensor = host_buffer(tensor.sizes(), tensor.scalar_type(), device);
  idle_.push(true);
}

void CheckpointWriter::snapshot(const StatePart& state, c10::Stream stream) {
  idle_.pop();
  for (const auto& [name, tensor] : state.tensors) copy_on(stream, snapshot_.tensors.at(name), tensor);
  copied_ = record_event(stream);
}

void CheckpointWriter::await_written() { idle_.push(idle_.pop()); }

void CheckpointWriter::write_forever() {
  while (true) {
    const int64_t step = released_.pop();
    copied_.synchronize();
    checkpoints_.save(step, snapshot_);
    if (snapshot_.rank == 0) checkpoints_.prune(keep_);
    idle_.push(true);
  }
}

}  // namespace blockdraft
