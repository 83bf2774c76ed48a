#include "generate/batch_size.h"

#include <algorithm>

namespace blockdraft {
namespace {

constexpr int64_t kSequencesPerSpareState = 64;
constexpr int64_t kLeastTableTokens = 1 << 16;  // so that a longer prompt seldom needs new caches

}  // namespace

BatchLimits BatchLimits::on(at::Device device) {
  if (device.is_cuda())
    return {.sequences = 1024, .prefill_tokens = 8192, .tree_nodes = 1024, .cache_bytes = INT64_MAX};
  return {.sequences = 256, .prefill_tokens = 2048, .tree_nodes = 256, .cache_bytes = int64_t{2} << 30};
}

BatchSize fit_batch(const CacheCosts& costs, const BatchDemand& demand, int64_t room) {
  const int64_t longest = least_pages(demand.longest);
  const auto with = [&](int64_t sequences, int64_t pages) {
    const int64_t spare = costs.state > 0 ? 2 + sequences / kSequencesPerSpareState : 0;
    return BatchSize{sequences,
                     {.sequences = 1 + sequences + spare,
                      .pages = std::max(1 + pages, longest),
                      .pages_per_sequence = std::max(2 * longest, pages_for(kLeastTableTokens)),
                      .tree_nodes = demand.tree_nodes}};
  };
  const int64_t mean = pages_for(demand.mean) + 1;
  int64_t sequences = std::clamp<int64_t>(room / (costs.sequence + mean * costs.page), 1, demand.sequences);
  while (sequences > 1 && costs.of(with(sequences, sequences * mean).caches) > room) --sequences;
  const int64_t affordable = longest - 1 + (room - costs.of(with(sequences, 0).caches)) / costs.page;
  return with(sequences, std::min(affordable, sequences * longest));
}

}  // namespace blockdraft
