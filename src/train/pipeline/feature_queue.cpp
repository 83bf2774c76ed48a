#include "train/pipeline/feature_queue.h"

#include "base/transfer.h"

namespace blockdraft {

Event FeatureBuffer::sum_up(int64_t count, const Event& arrived) const {
  const c10::StreamGuard guard(inbound);
  arrived.block(inbound);
  copy_on(inbound, sum, features.narrow(0, 0, count).sum());
  return record_event(inbound);
}

std::deque<FeatureBuffer>& FeatureQueue::add_drafter(at::Device device, int64_t buffers) {
  DrafterQueue& queue = queues_.emplace_back(buffers, stop_);
  while (std::ssize(queue.buffers) < buffers) queue.free.push(&queue.buffers.emplace_back(device, stop_));
  return queue.buffers;
}

std::optional<FeatureQueue::Claim> FeatureQueue::claim() {
  const std::scoped_lock lock(claiming_);
  return take_next(/*waits=*/true);
}

std::optional<FeatureQueue::Claim> FeatureQueue::try_claim() {
  const std::unique_lock lock(claiming_, std::try_to_lock);
  return lock ? take_next(/*waits=*/false) : std::nullopt;
}

std::optional<FeatureQueue::Claim> FeatureQueue::take_next(bool waits) {
  while (listed_.empty() && next_step_ <= schedule_.steps()) list_next_step();
  if (listed_.empty()) return {};
  const Task task = listed_.front();
  DrafterQueue& queue = queues_[task.owner - first_rank_];
  if (queue.next == nullptr) queue.next = waits ? queue.free.pop() : queue.free.pop_within({}).value_or(nullptr);
  if (queue.next == nullptr || !(waits || queue.next->emptied.has_passed())) return {};
  FeatureBuffer* buffer = std::exchange(queue.next, nullptr);
  buffer->emptied.synchronize();
  listed_.pop_front();
  queue.reserved.push(buffer);
  return Claim{task, *buffer};
}

FeatureBuffer& FeatureQueue::receive(int64_t drafter, c10::Stream stream) {
  FeatureBuffer& buffer = *queues_[drafter].reserved.pop();
  buffer.filled.pop().block(stream);
  return buffer;
}

void FeatureQueue::release(int64_t drafter, FeatureBuffer& buffer, c10::Stream stream) {
  buffer.emptied = record_event(stream);
  queues_[drafter].free.push(&buffer);
}

void FeatureQueue::list_next_step() {
  const int64_t step = next_step_++;
  for (const auto& tasks : {schedule_.training_tasks(step), schedule_.evaluation_tasks_after(step)}) {
    std::ranges::copy_if(tasks, std::back_inserter(listed_), [&](const Task& task) {
      return task.owner >= first_rank_ && task.owner < first_rank_ + std::ssize(queues_);
    });
  }
}

}  // namespace blockdraft
