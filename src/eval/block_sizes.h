// A drafter at the block sizes with which it may be served. An engine that is asked for fewer drafts runs a narrower
// block. Its slots attend to each other, so its drafts are not the first ones of the trained block.
#pragma once

#include "drafter/drafter.h"

namespace blockdraft {

/// The drafter as it was trained, and then the same weights with blocks of 1, 3, 7 and 15 drafts, as far as those are
/// fewer, and of `also_drafts`. A size that its variant or window rules out is left out.
std::vector<Drafter> load_at_block_sizes(const Path& folder, const Target& target, int64_t also_drafts = 0);

}  // namespace blockdraft
