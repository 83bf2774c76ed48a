// The tokens to which a model's configs give a meaning.
#pragma once

#include "target/info.h"

namespace blockdraft {

/// Takes the ids under every key like "pad_token_id". Those outside the vocabulary, such as -1, stand for none.
void collect_tokens(const Config& source, TargetInfo& target);

}  // namespace blockdraft
