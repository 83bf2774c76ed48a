#include "generate/batch_size.h"

#include <algorithm>
#include <ranges>

namespace blockdraft {
namespace {

constexpr int64_t kSequencesPerSpareState = 128;
constexpr int64_t kReplyPagesPerMissingPage = 8;
constexpr int64_t kLeastTableTokens = 1 << 16;  // so that a longer prompt seldom needs new caches
constexpr int64_t kPagesBesideWindow = 2;       // one that the window covers in part, and one that is freed late

}  // namespace

BatchLimits BatchLimits::on(at::Device device, int64_t groups) {
  if (device.is_cpu())
    return {.sequences = 256, .prefill_tokens = 2048, .tree_nodes = 256, .cache_bytes = (int64_t{2} << 30) / groups};
  // Each group has activations of its own on every device.
  const int64_t prefill_tokens = std::max<int64_t>(4096 / groups, 2048);
  return {.sequences = 1024, .prefill_tokens = prefill_tokens, .tree_nodes = 1024, .cache_bytes = INT64_MAX};
}

int64_t least_window_pages(int64_t tokens, int64_t window, int64_t pass_tokens) {
  return window > 0 ? least_pages(std::min(tokens, window + pass_tokens + kPagesBesideWindow * ops::kPageTokens)) : 1;
}

BatchSize fit_batch(const CacheCosts& costs, const BatchDemand& demand, int64_t room, const CacheRoom& devices) {
  const int64_t longest = least_pages(demand.longest);
  const int64_t least_window = least_window_pages(demand.longest, costs.window, demand.pass_tokens);
  const auto with = [&](int64_t sequences, int64_t pages) {
    const int64_t spare = costs.state > 0 ? 2 + sequences / kSequencesPerSpareState : 0;
    const int64_t in_windows =
        costs.window > 0 ? sequences * (pages_for(costs.window) + kPagesBesideWindow) + pages_for(demand.pass_tokens)
                         : 0;
    return BatchSize{sequences,
                     {.sequences = 1 + sequences + spare,
                      .pages = std::max(1 + pages, longest),
                      .pages_per_sequence = std::max(2 * longest, pages_for(kLeastTableTokens)),
                      .tree_nodes = demand.tree_nodes,
                      .window_pages = std::max(1 + std::min(pages, in_windows), least_window)},
                     demand.pass_tokens,
                     costs.window};
  };
  const int64_t mean = std::min(pages_for(demand.mean) + 1, pages_for(demand.longest));
  const auto fits = [&](const BatchSize& size) { return costs.of(size.caches) <= room && devices.holds(size.caches); };
  // The largest number up to `most` that fits, or `least`.
  const auto largest = [&](int64_t least, int64_t most, const auto& size_with) {
    const auto numbers = std::views::iota(least + 1, most + 1);
    const auto holds = [&](int64_t number) { return fits(size_with(number)); };
    return least + static_cast<int64_t>(std::ranges::partition_point(numbers, holds) - numbers.begin());
  };
  // A few sequences left over would take all their steps by themselves. Recomputing some near their ends costs less.
  const int64_t all = std::max<int64_t>(demand.sequences, 1);
  const int64_t missing = pages_for(demand.mean_reply) / kReplyPagesPerMissingPage;
  const int64_t sequences = fits(with(all, all * (mean - missing)))
                                ? all
                                : largest(1, all, [&](int64_t count) { return with(count, count * mean); });
  return with(sequences, largest(0, sequences * longest, [&](int64_t pages) { return with(sequences, pages); }));
}

}  // namespace blockdraft
