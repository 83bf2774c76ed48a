// What the target's own MTP head gets on the replies, beside a drafter.
#pragma once

#include "base/progress.h"
#include "drafter/drafter.h"
#include "eval/eval_prompts.h"

namespace blockdraft {

/// The head's first drafts do not depend on how many follow, so one replay serves every number up to `most_drafts`.
class MtpBaseline {
 public:
  /// If the head in `folder` cannot be run it only notes why, since drafters can be measured without it.
  MtpBaseline(const Target& target, const Path& folder, const EvalPrompts& data, int64_t most_drafts,
              const Progress& progress);

  /// The keys `mtp`, `gain_over_mtp` and `mtp_missing` of a drafter's result. `sizes` is from `load_at_block_sizes`,
  /// and `chain` has the rounds of the first.
  Json describe(std::span<const Drafter> sizes, const Rounds& chain) const;

 private:
  Rounds rounds(int64_t drafts) const;

  const EvalPrompts& data_;
  std::vector<std::vector<int32_t>> accepted_;  // from `accepted_by_mtp` for each reply; empty without a head
  Json why_missing_;
};

}  // namespace blockdraft
