// The target's replies to many prompts, by continuous batching.
#pragma once

#include <functional>
#include <vector>

#include "target/target.h"

namespace blockdraft {

struct Sampling {
  double temperature = 0;  // 0 is greedy
  int64_t top_k = 0;       // 0 for no limit
  double top_p = 1;
  uint64_t seed = 0;
};

struct Prompt {
  std::vector<int32_t> tokens;
  uint64_t key = 0;  // with the seed and the output position, decides each random draw
};

struct Reply {
  std::vector<int32_t> tokens;  // with the stop token, if one came
  bool cut_off = false;
};

struct ReplySettings {
  int64_t max_new_tokens = 0;
  std::vector<int32_t> stop_tokens;
  Sampling sampling;
};

/// Calls `on_reply` on this thread with each prompt's index, as its reply ends. It may throw to cancel the rest.
void generate_replies(const Target& target, const std::vector<Prompt>& prompts, const ReplySettings& settings,
                      const std::function<void(int64_t index, Reply reply)>& on_reply);

}  // namespace blockdraft
