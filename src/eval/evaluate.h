// How well drafters suit a target on some prompts.
#pragma once

#include "eval/eval_prompts.h"
#include "generate/decoder.h"

namespace blockdraft {

struct EvalSettings {
  ReplySettings replies;
  std::vector<int64_t> tree_budgets;   // the chain is always measured, and comes first
  int64_t timed_prompts = 0;           // that are also really decoded, by every method
  int64_t served_drafts = 0;           // a further block size for the last drafter, by its number of drafts
  std::vector<int64_t> concurrencies;  // sizes of batches whose rounds are timed, at every block size
  Path target_folder;                  // where its MTP head is looked for
};

/// Replays every method of each drafter, n-gram lookup and the target's MTP head on the same replies. The result is a
/// list with an object for each drafter, whose keys are in docs/decoding.md.
Json evaluate(const Target& target, const std::vector<Path>& drafter_folders, EvalPrompts data,
              const EvalSettings& settings, const Progress& progress);

}  // namespace blockdraft
