#include <algorithm>

#include <c10/util/accumulate.h>

#include "target/target.h"

namespace blockdraft {
namespace {

/// Activations that one token has alive at the peak of a layer, beside the residual stream.
int64_t peak_width(const TargetConfig& config, int64_t layer) {
  const int64_t attention = ((config.gated_attention ? 5 : 3) * config.heads + 4 * config.kv_heads) * config.head_size;
  const int64_t delta = 2 * config.delta.channels() + 4 * config.delta.value_width();
  const MixtureConfig& mixture = config.mixture;
  const int64_t mlp = mixture.routed[layer] ? 3 * config.mlp_width + 2 * mixture.chosen * config.hidden : 3 * config.dense_width;
  return std::max(config.mixing[layer] == Mixing::kAttention ? attention : delta, mlp);
}

/// For one token of a row of `tokens`, on average.
int64_t mixing_flops(const TargetConfig& config, int64_t layer, int64_t tokens) {
  if (config.mixing[layer] == Mixing::kAttention) return 2 * (tokens + 1) * config.heads * config.head_size;
  return 6 * config.delta.key_size * config.delta.value_width();  // reading, updating and querying the state
}

}  // namespace

TargetCost target_cost(const TargetConfig& config, ops::Precision precision, int64_t layers, int64_t tokens) {
  const int64_t element_bytes = precision == ops::Precision::kFp32 ? 4 : 2;
  const auto bytes_in = [&](Storage storage) -> int64_t {
    if (storage == Storage::kFp32) return 4;
    return storage == Storage::kQuantisable && precision == ops::Precision::kFp8 ? 1 : element_bytes;
  };
  TargetCost cost{.vocabulary_bytes = (config.tied_embeddings ? 1 : 2) * config.vocabulary * config.hidden * element_bytes};
  for (int64_t layer = 0; layer < std::min(layers, config.layers); ++layer) {
    Inventory inventory;
    read_layer(inventory, config, layer);
    for (const auto& [spec, storage] : inventory.entries()) {
      const int64_t elements = c10::multiply_integers(spec.shape);
      cost.layer_bytes += elements * bytes_in(storage);
      if (spec.shape.size() != 2) continue;
      auto uses = static_cast<double>(tokens);
      if (spec.name.find(".experts.") != std::string::npos) {
        uses *= static_cast<double>(config.mixture.chosen) / static_cast<double>(config.mixture.experts);
      }
      cost.product_flops += 2 * uses * static_cast<double>(elements);
    }
    cost.mixing_flops += static_cast<double>(tokens * mixing_flops(config, layer, tokens));
    cost.activation_bytes = std::max(cost.activation_bytes, tokens * (4 * config.hidden + peak_width(config, layer)) * element_bytes);
  }
  return cost;
}

}  // namespace blockdraft
