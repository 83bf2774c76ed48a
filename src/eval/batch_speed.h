// How long a round takes when many requests are decoded together.
#pragma once

#include "base/progress.h"
#include "drafter/drafter.h"
#include "eval/eval_prompts.h"

namespace blockdraft {

/// What `count` requests hold at a random moment of a steady load: each is a prompt and the start of its reply. They
/// are spread evenly over all the replies' rounds, so a long reply is there more often, as it is in a server.
TokenLists texts_in_flight(const EvalPrompts& data, int64_t count);

/// Times full batches of each of `concurrencies` requests: plain, and with each of `drafters`, which are from
/// `load_at_block_sizes`. For each drafter, an object with
///   device
///   rounds   a list of `concurrency`, `drafts` (0: plain) and `round_ms`, which is null for a batch that is too large
std::vector<Json> time_batches(const Target& target, const std::vector<std::vector<Drafter>>& drafters,
                               const EvalPrompts& data, std::span<const int64_t> concurrencies,
                               const Sampling& sampling, const Progress& progress);

}  // namespace blockdraft
