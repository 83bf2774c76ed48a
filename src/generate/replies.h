// The target's replies to many prompts, by continuous batching.
#pragma once

#include <functional>
#include <vector>

#include "generate/request.h"
#include "target/target.h"

namespace blockdraft {

using OnReply = std::function<void(int64_t index, Reply reply)>;

struct Batching {
  int64_t max_sequences = 0;  // in flight at once; 0 for as many as pay and fit in memory
  std::function<void()> on_step = [] {};
};

/// Calls `on_reply` with each prompt's index, as its reply ends. Callbacks run on this thread, and may throw to cancel
/// the rest.
void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const OnReply& on_reply, const Batching& batching = {});

/// `generate_replies` for a caller that does not hold the target itself.
using ReplyGenerator =
    std::function<void(const std::vector<Prompt>&, const ReplySettings&, const OnReply&, const Batching&)>;

}  // namespace blockdraft
