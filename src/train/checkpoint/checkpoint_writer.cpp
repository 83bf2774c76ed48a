#include "train/checkpoint/checkpoint_writer.h"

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
    const Saving saving = released_.pop();
    copied_.synchronize();
    if (saving.best_states) {  // first, so that a run which resumes from this step or later finds them
      StatePart weights = snapshot_;
      std::erase_if(weights.tensors, [](const auto& entry) { return !entry.first.starts_with(kMasterPrefix); });
      saving.best_states->save(saving.step, weights);
    }
    if (saving.as_checkpoint) {
      checkpoints_.save(saving.step, snapshot_);
      if (snapshot_.rank == 0) checkpoints_.prune(keep_, saving.spared);
    }
    idle_.push(true);
  }
}

}  // namespace blockdraft
