// The target's own MTP head on a finished reply, as vLLM runs it.
//
// A round's first draft comes from a causal pass over the text, in which each of the target's final states is paired
// with the next token. Each further draft is one more position, from the head's last output and last draft. It attends
// to that pass up to the anchor, and to the round's own positions. A draft counts only if all before it were right, so
// the text's own tokens stand in for the earlier drafts.
#pragma once

#include "generate/request.h"
#include "target/mtp_head.h"

namespace blockdraft {

/// For each token of the reply but its last: how many of the tokens after it the head drafts there before its first
/// miss, up to `drafts`. `text` is a prompt and its reply, whose last token is taken to repeat. Refuses a head whose
/// states are not finite.
std::vector<int32_t> accepted_by_mtp(const MtpHead& head, Tokens text, int64_t reply_start, int64_t drafts);

/// The logits of those drafts, to compare with another implementation. -> [anchors, drafts, V]
Tensor mtp_logits(const MtpHead& head, Tokens text, int64_t reply_start, int64_t drafts);

}  // namespace blockdraft
