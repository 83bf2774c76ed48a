// The speed-up of real decoding, one prompt at a time.
#pragma once

#include "base/json.h"
#include "generate/decoder.h"

namespace blockdraft {

/// Times plain decoding and each of `budgets`, which may hold kChain. The prefill and its token are left out.
Json time_decoding(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
                   const std::vector<int64_t>& budgets, const ReplySettings& settings, const Progress& progress);

}  // namespace blockdraft
