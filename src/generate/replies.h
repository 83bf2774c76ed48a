// The target's replies to many prompts, by continuous batching.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "generate/request.h"
#include "target/target.h"

namespace blockdraft {

class Drafter;

using OnReply = std::function<void(int64_t index, Reply reply)>;

struct Batching {
  int64_t max_sequences = 0;  // in flight at once; 0 for as many as pay and fit in memory
  std::function<void()> on_step = [] {};
  const Drafter* drafter = nullptr;  // with one, steps speculate whenever that is measured to pay
  int64_t max_pages = 0;             // of the KV cache; 0 for as many as fit. One sequence always gets what it needs
  /// Batches on several threads must share this, because torch sets up and destroys graphs one at a time.
  std::shared_ptr<std::mutex> exclusive = std::make_shared<std::mutex>();

  /// The most tokens that a sequence brings to a step.
  int64_t step_width() const;
};

struct BatchCounts {
  int64_t tokens_written = 0;
  int64_t prefilled_tokens = 0;
  int64_t reused_tokens = 0;  // of prompts, which were found in the caches
  int64_t preemptions = 0;    // of sequences that gave up their pages, to be run again later
  int64_t speculative_steps = 0;
};

/// Takes prompts at any time, so that it stays full. One thread must make all its steps. It has a group of sequences
/// for each stage of the target, and the groups follow each other through the stages.
class ReplyBatch {
 public:
  struct Answer {
    int64_t id = 0;
    Reply reply;  // empty if the target's states are not finite on it
  };

  ReplyBatch(const Target& target, const ReplySettings& settings, const Batching& batching = {});
  ReplyBatch(const ReplyBatch&) = delete;
  ReplyBatch& operator=(const ReplyBatch&) = delete;
  ~ReplyBatch();

  void add(int64_t id, Prompt prompt);
  /// How many more prompts would keep it full.
  int64_t wanted() const;
  /// Prompts whose replies it has yet to return.
  int64_t pending() const;
  BatchCounts counts() const;

  /// Runs until a reply ends, or for a fraction of a second. The device goes on with a pass after it returns.
  std::vector<Answer> step();

 private:
  class Group;
  std::vector<std::unique_ptr<Group>> groups_;
};

/// Calls `on_reply` with each prompt's index, as its reply ends. Callbacks run on this thread, and may throw to cancel
/// the rest.
void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const OnReply& on_reply, const Batching& batching = {});

/// `generate_replies` for a caller that does not hold the target itself.
using ReplyGenerator =
    std::function<void(const std::vector<Prompt>&, const ReplySettings&, const OnReply&, const Batching&)>;

}  // namespace blockdraft
