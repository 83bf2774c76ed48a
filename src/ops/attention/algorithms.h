// The ways to run attention forward, which differ only in speed and rounding, and the choice among them.
#pragma once

#include <vector>

#include "ops/backend.h"

namespace blockdraft::ops {

enum class AttentionAlgorithm { kWideTiles, kNarrowTiles, kFlashAttention };

std::string name_of(AttentionAlgorithm way);
/// Those of our kernel. The first serves where nothing is tuned.
std::vector<AttentionAlgorithm> own_ways(int64_t head_size);

/// Attention over fewer tokens takes too little time to be worth tuning.
constexpr int64_t kLeastTunedTokens = 1024;
/// The tokens, slots or rows of a trial that stands for `count`. Similar sizes share one, and none takes much memory.
int64_t trial_size(int64_t count);

/// Enqueues one way on made-up inputs, since those of a warm-up are padding.
using AttentionTrial = std::function<void(AttentionAlgorithm)>;
/// `prepare` is called only if `key` is new.
AttentionAlgorithm fastest_way(const Backend& backend, const std::string& key, const std::vector<AttentionAlgorithm>& ways,
                         const std::function<AttentionTrial()>& prepare);

}  // namespace blockdraft::ops
