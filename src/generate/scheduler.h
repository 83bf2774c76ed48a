// Decides what each pass of a batch holds, and reads its tokens. One pass is enqueued behind the one that runs, so the
// device never waits for the host, and a sequence whose reply ends takes one step more than it needs.
#pragma once

#include <deque>

#include "generate/replies.h"
#include "generate/sequence_table.h"
#include "generate/speculation_gauge.h"

namespace blockdraft {

/// What outlasts the caches, which are made anew when the prompts outgrow them.
struct BatchQueue {
  std::deque<SharedSequence> waiting;
  std::vector<SharedSequence> ended;
  BatchCounts counts;
  SpeculationGauge gauge;
};

class Scheduler {
 public:
  Scheduler(const Target& target, const ReplySettings& settings, const Batching& batching, const BatchSize& size,
            BatchQueue& queue);

  const BatchSize& size() const { return size_; }
  /// Whether it is the next turn of a chat whose last is still cached.
  bool continues_a_reply(const Sequence& sequence);

  /// Enqueues a pass, if there is work for one, and reads the pass before it. No prompt starts while `most_running`
  /// run.
  void advance(int64_t most_running);
  /// Reads the pass in flight, and puts every sequence back in the queue.
  void vacate();

 private:
  struct Pass {
    std::vector<SharedSequence> sequences;  // for each row; null for a chunk that does not end its prompt
    int64_t step_size = 0;                  // 0 for a pass with chunks
    bool speculates = false;
    Tensor tokens;  // on the host, once `done` has passed
    Event begun;
    Event done;
  };

  std::optional<Pass> enqueue(int64_t most_running);
  bool is_time_to_admit() const;
  std::vector<SharedSequence> make_room_to_step();
  std::vector<Chunk> choose_chunks(int64_t most_running, std::vector<SharedSequence>& sequences);
  void preempt(SharedSequence sequence);
  void read(const Pass& pass);
  void retry_or_give_up(const SharedSequence& sequence);
  void finish(const SharedSequence& sequence);

  const ReplySettings& settings_;
  BatchQueue& queue_;
  at::Device device_;
  BatchSize size_;
  int64_t width_;  // of a speculative step; 1 without a drafter
  BatchPasses passes_;
  SequenceTable table_;
  std::optional<Pass> in_flight_;
  bool last_pass_was_full_ = false;  // of chunks
};

}  // namespace blockdraft
