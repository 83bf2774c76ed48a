// Runs of token ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace blockdraft {

using Tokens = std::span<const int32_t>;
using TokenLists = std::vector<std::vector<int32_t>>;

inline int64_t common_prefix(Tokens first, Tokens second) {
  return std::ranges::mismatch(first, second).in1 - first.begin();
}

}  // namespace blockdraft
