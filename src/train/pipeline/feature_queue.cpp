#include "train/pipeline/feature_queue.h"

#include "base/transfer.h"

namespace blockdraft {

std::deque<Slot>& FeatureQueue::add_lane(at::Device device, int64_t slots) {
  Lane& lane = lanes_.emplace_back(slots, stop_);
  while (std::ssize(lane.slots) < slots) lane.free.push(&lane.slots.emplace_back(device, stop_));
  return lane.slots;
}

std::optional<FeatureQueue::Claim> FeatureQueue::claim() {
  const std::scoped_lock lock(claiming_);
  while (listed_.empty() && next_step_ <= schedule_.steps()) list_next_step();
  if (listed_.empty()) return {};
  const Job job = listed_.front();
  listed_.pop_front();
  Lane& lane = lanes_[job.owner - first_rank_];
  Slot* slot = lane.free.pop();
  slot->emptied.synchronize();
  lane.reserved.push(slot);
  return Claim{job, *slot};
}

Slot& FeatureQueue::receive(int64_t lane, c10::Stream stream) {
  Slot& slot = *lanes_[lane].reserved.pop();
  slot.filled.pop().block(stream);
  return slot;
}

void FeatureQueue::release(int64_t lane, Slot& slot, c10::Stream stream) {
  slot.emptied = record_event(stream);
  lanes_[lane].free.push(&slot);
}

void FeatureQueue::list_next_step() {
  const int64_t step = next_step_++;
  for (const auto& jobs : {schedule_.lessons(step), schedule_.exams_after(step)}) {
    std::ranges::copy_if(jobs, std::back_inserter(listed_), [&](const Job& job) {
      return job.owner >= first_rank_ && job.owner < first_rank_ + std::ssize(lanes_);
    });
  }
}

}  // namespace blockdraft
