// Carries the target's taps to the drafter workers, in slots that are allocated once.
#pragma once

#include <deque>

#include "base/channel.h"
#include "data/tables.h"
#include "train/pipeline/schedule.h"

namespace blockdraft {

struct Slot {
  Slot(at::Device device, const std::stop_token& stop) : inbound(new_stream(device)), filled(1, stop) {}

  at::Tensor features;       // on the drafter's device
  at::Tensor staging;        // pinned, if some target cannot reach that device
  c10::Stream inbound;       // copies from `staging`
  at::Tensor table_storage;  // pinned: both workers upload the tables from here

  BatchTables tables;
  int64_t tokens = 0;  // less padding
  Channel<Event> filled;
  Event emptied;
};

class FeatureQueue {
 public:
  struct Claim {
    Job job;
    Slot& slot;
  };

  /// It serves the drafter workers of this process, whose ranks start at `first_rank`.
  FeatureQueue(const Schedule& schedule, int64_t first_rank, std::stop_token stop)
      : schedule_(schedule), first_rank_(first_rank), stop_(std::move(stop)), next_step_(schedule.resumed_from) {}

  /// Adds the next drafter worker, and returns its slots for the caller to furnish.
  std::deque<Slot>& add_lane(at::Device device, int64_t slots);

  /// For any target worker: the next job, with the slot that it must fill. Slots are reserved in the order of the jobs,
  /// so a late job never finds its drafter's slots taken by later ones. Empty when no job is left.
  std::optional<Claim> claim();

  /// For a drafter worker: the slot of its next job, which `stream` may then read.
  Slot& receive(int64_t lane, c10::Stream stream);
  /// The slot is reused once `stream` has come this far.
  void release(int64_t lane, Slot& slot, c10::Stream stream);

 private:
  struct Lane {
    Lane(int64_t capacity, const std::stop_token& stop) : free(capacity, stop), reserved(capacity, stop) {}

    std::deque<Slot> slots;
    Channel<Slot*> free;
    Channel<Slot*> reserved;
  };

  void list_next_step();

  const Schedule& schedule_;
  int64_t first_rank_;
  std::stop_token stop_;
  std::deque<Lane> lanes_;

  std::mutex claiming_;
  std::deque<Job> listed_;
  int64_t next_step_;
};

}  // namespace blockdraft
