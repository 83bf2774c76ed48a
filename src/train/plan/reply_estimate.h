// How long the target should take to write replies, from its config and the cards' data sheets.
#pragma once

#include "base/json.h"
#include "ops/backend.h"
#include "train/plan/machine.h"

namespace blockdraft {

struct ReplyLoad {
  int64_t replies = 0;
  int64_t prompt_tokens = 0;  // these two are means
  int64_t reply_tokens = 0;
  int64_t max_new_tokens = 0;
};

struct ReplyEstimate {
  double seconds = 0;
  int64_t writers = 0;  // those that the target fits on, with a sequence of the longest
};

/// Each of `writers` is the devices of one target. It counts no speculation or shared prefix.
ReplyEstimate estimate_replies(const Path& target, ops::Precision precision, const Machine& machine,
                               const std::vector<std::vector<at::Device>>& writers, const ReplyLoad& load);

}  // namespace blockdraft
