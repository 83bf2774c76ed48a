#include "ops/attention/algorithms.h"

#include <algorithm>
#include <bit>

#include "kernels/attention/heads.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kLargestTrial = 8192;

}  // namespace

std::string name_of(AttentionAlgorithm algorithm) {
  if (algorithm == AttentionAlgorithm::kFlashAttention) return "flash attention";
  return algorithm == AttentionAlgorithm::kWideTiles ? "wide tiles" : "narrow tiles";
}

std::vector<AttentionAlgorithm> own_algorithms(int64_t head_size) {
  if (!kernels::has_narrow_tiles(static_cast<int>(head_size))) return {AttentionAlgorithm::kWideTiles};
  return {AttentionAlgorithm::kWideTiles, AttentionAlgorithm::kNarrowTiles};
}

int64_t trial_size(int64_t count) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))), kLargestTrial);
}

AttentionAlgorithm fastest_algorithm(const Backend& backend, const std::string& key,
                                     const std::vector<AttentionAlgorithm>& algorithms,
                                     const std::function<AttentionTrial()>& prepare) {
  AttentionTrial trial;
  return algorithms[backend.tune(key, static_cast<int>(algorithms.size()), [&](int candidate) {
    if (!trial) trial = prepare();
    trial(algorithms[candidate]);
    return true;
  })];
}

}  // namespace blockdraft::ops
