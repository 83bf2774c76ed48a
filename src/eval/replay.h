// The rounds that speculative decoding would have taken over a reply, found without decoding; see acceptance.h.
#pragma once

#include "eval/acceptance.h"
#include "drafter/drafter.h"

namespace blockdraft {

/// For each of `budgets`, which may hold kChain, the tokens that each round commits. `text` is a prompt followed, from
/// `reply_start` on, by the target's reply. It costs one pass of the target, and a block at each position of the reply.
std::vector<std::vector<int32_t>> replay_budgets(const Target& target, const Drafter& drafter, Tokens text,
                                                 int64_t reply_start, std::span<const int64_t> budgets);

}  // namespace blockdraft
