// How well a drafter suits a target on some prompts.
#pragma once

#include "generate/decoder.h"

namespace blockdraft {

struct AssessmentSettings {
  ReplySettings replies;
  std::vector<int64_t> tree_budgets;  // the chain is always assessed, and comes first
  int64_t timed_prompts = 0;          // that are also really decoded, by every method
};

/// The target replies to the prompts, each of which has a name in `sources`, and every method is replayed on the
/// replies. docs/decoding.md lists the keys of the result.
Json assess(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
            const std::vector<std::string>& sources, const AssessmentSettings& settings, const Progress& progress);

}  // namespace blockdraft
