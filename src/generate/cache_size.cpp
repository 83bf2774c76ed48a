#include "generate/cache_size.h"

#include <iomanip>

#include "base/arithmetic.h"
#include "generate/lazy_graph.h"
#include "ops/decode/cached_delta.h"
#include "target/cost.h"

namespace blockdraft {

int64_t pages_for(int64_t tokens) { return ceil_div(tokens, ops::kPageTokens); }

int64_t first_page_seen(int64_t position, int64_t window) {
  return std::max<int64_t>(position - window + 1, 0) / ops::kPageTokens;
}

CacheSize CacheSize::for_one_sequence(const TargetConfig& target, int64_t tokens, int64_t pass_tokens,
                                      int64_t tree_nodes) {
  const int64_t pages = pages_for(tokens);
  const int64_t within_reach = pages_for(target.kv_group(/*sliding=*/true).window + pass_tokens) + 1;
  return {.pages = pages,
          .pages_per_sequence = pages,
          .tree_nodes = tree_nodes,
          .window_pages = std::min(pages, within_reach)};
}

CacheCosts::CacheCosts(const TargetConfig& target, const DrafterConfig* drafter, ops::Precision precision) {
  const int64_t element = ops::element_bytes(precision);
  const int64_t logits = 2 * target.vocabulary * element;
  const int64_t delta_layers = target.layers_with<DeltaNetSpec>();
  const KvGroup full = target.kv_group(/*sliding=*/false);
  const KvGroup sliding = target.kv_group(/*sliding=*/true);
  const int64_t keys =
      full.layers * full.width() + (drafter != nullptr ? std::ssize(drafter->layers) * drafter->kv_width() : 0);
  state = ops::DeltaCache::bytes_per_sequence(precision, target.delta_shape(), delta_layers);
  sequence = state + logits;
  page = std::max<int64_t>(2 * keys * ops::kPageTokens * element, 1);
  window_page = 2 * sliding.layers * sliding.width() * ops::kPageTokens * element;
  window = sliding.window;
  tree_node = ops::DeltaCache::bytes_per_tree_node(precision, target.delta_shape(), delta_layers) + logits;
}

int64_t room_for_caches(const TargetConfig& target, ops::Precision precision, int64_t free_bytes, int64_t tokens) {
  const int64_t spare = std::min(free_bytes / 20, int64_t{2} << 30);  // for graphs, and the allocator's gaps
  return free_bytes - spare - 2 * target_cost(target, precision, target.layers, padded_size(tokens)).activation_bytes;
}

CacheRoom::CacheRoom(const Target& target, const DrafterConfig* drafter, int64_t pass_tokens, int64_t batches) {
  release_cached_memory(target.backend()->device());
  for (const Stage& stage : target.stages()) {
    const ops::Backend& backend = *stage.backend();
    const int64_t room = room_for_caches(with_only(stage.layers(), target.config()), backend.precision(),
                                         describe(backend.device()).free_bytes / batches, pass_tokens);
    add(target.config(), stage.layers(), drafter, backend.precision(), backend.device(), room);
  }
}

void CacheRoom::add(const TargetConfig& target, LayerRange layers, const DrafterConfig* drafter,
                    ops::Precision precision, at::Device device, int64_t room) {
  TargetConfig own = with_only(layers, target);
  if (layers.first > 0) own.vocabulary = 0;
  const auto known = std::ranges::find(devices_, device, &OnDevice::device);
  OnDevice& entry = known != devices_.end() ? *known : devices_.emplace_back(device, room);
  entry.stages.emplace_back(own, layers.first == 0 ? drafter : nullptr, precision);
}

int64_t CacheRoom::OnDevice::bytes_for(const CacheSize& size) const {
  int64_t bytes = 0;
  for (const CacheCosts& costs : stages) bytes += costs.of(size);
  return bytes;
}

bool CacheRoom::holds(const CacheSize& size) const {
  return std::ranges::all_of(devices_, [&](const OnDevice& each) { return each.bytes_for(size) <= each.room; });
}

void CacheRoom::require_for(const CacheSize& size, int64_t tokens) const {
  for (const OnDevice& each : devices_) {
    const int64_t bytes = each.bytes_for(size);
    require(bytes <= each.room, std::fixed, std::setprecision(1), "Decoding a sequence of ", tokens, " tokens takes ",
            static_cast<double>(bytes) / kGiB, " GiB of caches", devices_.size() > 1 ? concat(" on ", each.device) : "",
            ", and there is room for ", static_cast<double>(std::max<int64_t>(each.room, 0)) / kGiB,
            ". Lower --max-new-tokens, or shorten the prompt.");
  }
}

}  // namespace blockdraft
