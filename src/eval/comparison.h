// Two ways of drafting, compared on the same replies.
#pragma once

#include "eval/statistics.h"

namespace blockdraft {

/// By how much the acceptance length of `ours` exceeds that of `baseline`. An object with
///   difference   null if there was no round
///   interval     of 95%. Both sides are resampled together, so a reply that is easy for both adds no noise
///   by_source    a list of the same two keys, with `source`
Json compare_rounds(const std::vector<ReplyRounds>& ours, const std::vector<ReplyRounds>& baseline);

}  // namespace blockdraft
