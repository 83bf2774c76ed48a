// The algorithms for attention's forward pass, and the tuning that picks one. They differ only in speed and rounding.
#pragma once

#include <vector>

#include "ops/backend.h"

namespace blockdraft::ops {

enum class AttentionAlgorithm { kWideTiles, kNarrowTiles, kFlashAttention };

std::string name_of(AttentionAlgorithm algorithm);
/// The algorithms that our own kernel has for this head size. The first is the default where nothing is tuned.
std::vector<AttentionAlgorithm> own_algorithms(int64_t head_size);

/// Attention over fewer tokens takes too little time to be worth tuning.
constexpr int64_t kLeastTunedTokens = 1024;
/// The size at which to time a call with `count` tokens, slots or rows: the next power of two, up to a limit. So
/// similar calls share a tuner key, and no trial takes much memory.
int64_t trial_size(int64_t count);

/// Enqueues one algorithm on made-up inputs. A warm-up's real inputs are all padding, and would time wrongly.
using AttentionTrial = std::function<void(AttentionAlgorithm)>;
/// The fastest of `algorithms`. `prepare` makes the trial, and is called only if `key` is new to the tuner.
AttentionAlgorithm fastest_algorithm(const Backend& backend, const std::string& key,
                                     const std::vector<AttentionAlgorithm>& algorithms,
                                     const std::function<AttentionTrial()>& prepare);

}  // namespace blockdraft::ops
