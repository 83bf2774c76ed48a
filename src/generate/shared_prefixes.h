// Prompts often begin alike, with a system message or a list of tools.
#pragma once

#include "generate/request.h"
#include "target/target.h"

namespace blockdraft {

/// As Target::forward on `tokens`, which are `rows` end to end and then any padding, but a prefix that rows share meets
/// the weights once. The mixer still sees every token.
TargetOutput forward_sharing_prefixes(const Target& target, std::span<const Tokens> rows, const Tensor& tokens,
                                      const Tensor& positions, TokenMixer& mixer, const OutputRequest& request);

}  // namespace blockdraft
