#include "train/run/checkpoint_writer.h"

#include "base/transfer.h"

namespace blockdraft {

Saver::Saver(const Checkpoints& checkpoints, int64_t keep, const std::stop_token& stop)
    : checkpoints_(checkpoints), keep_(keep), released_(1, stop), idle_(1, stop) {}

void Saver::allocate(const StatePart& state, at::Device device) {
  snapshot_ = state;
  for (auto& [name, tensor] : snapshot_.tensors) tensor = host_buffer(tensor.sizes(), tensor.scalar_type(), device);
  idle_.push(true);
}

void Saver::snapshot(const StatePart& state, c10::Stream stream) {
  idle_.pop();
  for (const auto& [name, tensor] : state.tensors) copy_on(stream, snapshot_.tensors.at(name), tensor);
  copied_ = mark(stream);
}

void Saver::await_written() { idle_.push(idle_.pop()); }

void Saver::write_forever() {
  while (true) {
    const int64_t step = released_.pop();
    copied_.synchronize();
    checkpoints_.save(step, snapshot_);
    if (snapshot_.rank == 0) checkpoints_.prune(keep_);
    idle_.push(true);
  }
}

}  // namespace blockdraft
