// What to decode, and what comes back.
#pragma once

#include <vector>

#include "base/tokens.h"
#include "ops/decode/sampling.h"
#include "target/info.h"

namespace blockdraft {

using ops::Sampling;

struct Prompt {
  std::vector<int32_t> tokens;
  uint64_t key = 0;  // with the seed and the output position, decides each random draw
};

struct ReplySettings {
  int64_t max_new_tokens = 0;
  std::vector<int32_t> stop_tokens;
  Sampling sampling;
};

struct Reply {
  std::vector<int32_t> tokens;  // with the stop token, if one came
  bool cut_off = false;

  /// Appends `token`, and says whether that ends the reply.
  bool ends_with(int32_t token, const ReplySettings& settings);
};

/// Refuses impossible settings, and prompts that are empty or hold ids outside the target's vocabulary.
void check_request(const TargetInfo& target, const std::vector<Prompt>& prompts, const ReplySettings& settings);

}  // namespace blockdraft
