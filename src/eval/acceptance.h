// Acceptance length by exact replay. A draft depends only on the text before it, and verification only compares it with
// the target's next tokens. So on a reply that the target wrote, stepping from anchor to anchor gives the rounds that
// decoding would have taken.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "generate/request.h"

namespace blockdraft {

/// The tokens that each round commits, its bonus token included. `accepted(anchor)` says how many of the tokens after
/// `anchor` the draft made there holds. The reply's first token comes from the prefill, and belongs to no round.
std::vector<int32_t> replay_rounds(int64_t reply_start, int64_t length,
                                   const std::function<int64_t(int64_t)>& accepted);

/// What n-gram lookup drafts after `text`: that which followed the latest earlier occurrence of its last three tokens,
/// or else of its last two, or of its last one.
Tokens lookup_draft(Tokens text, int64_t count);

/// The rounds that n-gram lookup would take over `text`, which is a prompt and its reply.
std::vector<int32_t> lookup_rounds(Tokens text, int64_t reply_start, int64_t block_size);

/// Whether the reply ends by repeating one stretch of text, which any drafter finds easy.
bool loops(Tokens reply);

}  // namespace blockdraft
