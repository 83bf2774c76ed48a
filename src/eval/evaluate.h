// How well drafters suit a target on some prompts.
#pragma once

#include "base/json.h"
#include "generate/decoder.h"

namespace blockdraft {

struct EvalSettings {
  ReplySettings replies;
  std::vector<int64_t> tree_budgets;  // the chain is always measured, and comes first
  int64_t timed_prompts = 0;          // that are also really decoded, by every method
  int64_t served_drafts = 0;          // a further block size for the last drafter, by its number of drafts
};

struct EvalPrompts {
  std::vector<Prompt> prompts;
  std::vector<std::string> sources;  // a name for each prompt
  std::vector<Reply> replies;        // to each prompt. If there are none, the target writes them
};

/// Replays every method of each drafter, and n-gram lookup, on the same replies. The result is a list with an object
/// for each drafter, whose keys are in docs/decoding.md.
Json evaluate(const Target& target, const std::vector<Path>& drafter_folders, EvalPrompts data,
              const EvalSettings& settings, const Progress& progress);

}  // namespace blockdraft
