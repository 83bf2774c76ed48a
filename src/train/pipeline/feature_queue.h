// Carries the target's taps to the drafter workers, in buffers that are allocated once.
#pragma once

#include <array>
#include <deque>

#include "base/channel.h"
#include "data/row_trees.h"
#include "data/tables.h"
#include "train/pipeline/schedule.h"

namespace blockdraft {

struct FeatureBuffer {
  FeatureBuffer(at::Device device, const std::stop_token& stop) : inbound(new_stream(device)), filled(1, stop) {}

  at::Tensor features;       // on the drafter's device
  at::Tensor staging;        // for one micro-batch's tokens; pinned, if some target cannot reach that device
  c10::Stream inbound;       // copies from `staging`
  at::Tensor table_storage;  // pinned: both workers upload the tables from here
  at::Tensor sum;            // pinned: of the features, and so finite only if all of them are
  at::Tensor device_sum;     // allocated on `inbound`, which thereby keeps the memory for a sum's scratch

  /// The features in use, with their padding. In a tree, the branches' follow the trunk's.
  at::Tensor filled_features() const;
  /// Computes their `sum` after `arrived`, and returns the event at which it is known.
  Event sum_up(const Event& arrived) const;

  BatchTables tables;
  std::vector<Branch> branches;
  bool is_for_long_rows = false;
  int64_t tokens = 0;             // less padding
  std::vector<int32_t> left_out;  // where the rows start that have become padding
  Channel<Event> filled;
  Event emptied;
};

class FeatureQueue {
 public:
  struct Claim {
    Task task;
    FeatureBuffer& buffer;
  };

  /// It serves the drafter workers of this process, whose ranks start at `first_rank`.
  FeatureQueue(const Schedule& schedule, int64_t first_rank, std::function<bool(const Task&)> is_long,
               std::stop_token stop)
      : schedule_(schedule),
        first_rank_(first_rank),
        is_long_(std::move(is_long)),
        stop_(std::move(stop)),
        next_step_(schedule.resumed_from) {}

  /// Adds the next drafter worker, and returns its buffers for the caller to allocate. Those for long rows come last.
  std::deque<FeatureBuffer>& add_drafter(at::Device device, int64_t buffers, int64_t long_buffers);
  /// For warming up, before any task is claimed.
  const FeatureBuffer& last_buffer(int64_t drafter) const { return queues_[drafter].buffers.back(); }

  /// For any target worker: the next task, with the buffer that it must fill. Buffers are reserved in the order of the
  /// tasks, or later tasks could take all of a drafter's buffers while it waits for an earlier one. Empty when no task
  /// is left.
  std::optional<Claim> claim();
  /// The same without waiting. Also empty if the task's buffer is not yet free.
  std::optional<Claim> try_claim();

  /// For a drafter worker: the buffer of its next task, which `stream` may then read.
  FeatureBuffer& receive(int64_t drafter, c10::Stream stream);
  /// The buffer is reused once `stream` has come this far.
  void release(int64_t drafter, FeatureBuffer& buffer, c10::Stream stream);

 private:
  struct FreeBuffers {
    Channel<FeatureBuffer*> released;
    FeatureBuffer* next = nullptr;  // taken from those, though the device may still be reading it
  };
  struct DrafterQueue {
    DrafterQueue(size_t capacity, const std::stop_token& stop)
        : free{{{{capacity, stop}}, {{capacity, stop}}}}, reserved(capacity, stop) {}

    FreeBuffers& free_for(bool long_rows) { return free[long_rows ? 1 : 0]; }

    std::deque<FeatureBuffer> buffers;
    std::array<FreeBuffers, 2> free;
    Channel<FeatureBuffer*> reserved;
  };

  std::optional<Claim> take_next(bool waits);
  void list_next_step();

  const Schedule& schedule_;
  int64_t first_rank_;
  std::function<bool(const Task&)> is_long_;
  std::stop_token stop_;
  std::deque<DrafterQueue> queues_;

  std::mutex claiming_;
  std::deque<Task> listed_;
  int64_t next_step_;
};

}  // namespace blockdraft
