#include "train/pipeline/feature_queue.h"

#include "base/transfer.h"

namespace blockdraft {

at::Tensor FeatureBuffer::filled_features() const {
  if (branches.empty()) return features.narrow(0, 0, tables.shape.tokens);
  const Branch& last = branches.back();
  return features.narrow(0, 0, RunConfig::padded_long_row(last.place + std::ssize(last.own_tokens())));
}

Event FeatureBuffer::sum_up(const Event& arrived) const {
  const c10::StreamGuard guard(inbound);
  arrived.block(inbound);
  copy_on(inbound, sum, device_sum.copy_(filled_features().sum()));
  return record_event(inbound);
}

std::deque<FeatureBuffer>& FeatureQueue::add_drafter(at::Device device, int64_t buffers, int64_t long_buffers) {
  DrafterQueue& queue = queues_.emplace_back(buffers + long_buffers, stop_);
  for (int64_t index = 0; index < buffers + long_buffers; ++index) {
    FeatureBuffer& buffer = queue.buffers.emplace_back(device, stop_);
    buffer.is_for_long_rows = index >= buffers;
    queue.free_for(buffer.is_for_long_rows).released.push(&buffer);
  }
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
  FreeBuffers& free = queue.free_for(is_long_(task));
  if (free.next == nullptr) free.next = waits ? free.released.pop() : free.released.pop_within({}).value_or(nullptr);
  if (free.next == nullptr || !(waits || free.next->emptied.has_passed())) return {};
  FeatureBuffer* buffer = std::exchange(free.next, nullptr);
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
  queues_[drafter].free_for(buffer.is_for_long_rows).released.push(&buffer);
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
