// How well a drafter suits a target on some prompts.
#pragma once

#include "base/json.h"
#include "generate/decoder.h"

namespace blockdraft {

struct EvalSettings {
  ReplySettings replies;
  std::vector<int64_t> tree_budgets;  // the chain is always measured, and comes first
  int64_t timed_prompts = 0;          // that are also really decoded, by every method
};

/// The target replies to the prompts, each of which has a name in `sources`, and every method is replayed on the
/// replies. docs/decoding.md lists the keys of the result.
Json evaluate(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
              const std::vector<std::string>& sources, const EvalSettings& settings, const Progress& progress);

}  // namespace blockdraft
