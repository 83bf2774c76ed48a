#include "target/cost.h"

#include <algorithm>

#include <c10/util/accumulate.h>

#include "kernels/recurrent/gated_delta.h"
#include "target/weights.h"

namespace blockdraft {
namespace {

// Activations of one token, in elements. The allocator keeps a mixer's blocks. Of the next MLP's tensors, only the
// SwiGLU's output in FP8 is small enough to reuse one.

int64_t mixer_width(const TargetConfig& config, int64_t layer) {
  if (config.mixing[layer] == Mixing::kAttention) {
    return ((config.gated_attention ? 5 : 3) * config.heads + 4 * config.kv_heads) * config.head_size;
  }
  const ops::DeltaShape& shape = config.delta;
  const int64_t chunk_bytes =
      shape.key_heads * kernels::kChunkKeysBytes + shape.value_heads * kernels::kChunkMixingBytes;
  return shape.channels() + 2 * shape.value_width() + chunk_bytes / kernels::kDeltaChunk / 2;
}

int64_t mlp_width(const TargetConfig& config, int64_t layer, bool in_fp8) {
  const MixtureConfig& mixture = config.mixture;
  if (!mixture.routed[layer]) return (in_fp8 ? 2 : 3) * config.dense_width;
  return mixture.chosen * (mixture.expert_width + config.hidden);
}

/// For one token of a row of `tokens`, on average.
int64_t mixing_flops(const TargetConfig& config, int64_t layer, int64_t tokens) {
  if (config.mixing[layer] == Mixing::kAttention) return 2 * (tokens + 1) * config.heads * config.head_size;
  return 6 * config.delta.key_size * config.delta.value_width();  // reading, updating and querying the state
}

}  // namespace

TargetCost target_cost(const TargetConfig& config, ops::Precision precision, int64_t layers, int64_t tokens) {
  const int64_t element_bytes = ops::element_bytes(precision);
  const auto bytes_in = [&](Storage storage) -> int64_t {
    if (storage == Storage::kFp32) return 4;
    return storage == Storage::kQuantisable && precision == ops::Precision::kFp8 ? 1 : element_bytes;
  };
  TargetCost cost{.vocabulary_bytes =
                      (config.tied_embeddings ? 1 : 2) * config.vocabulary * config.hidden * element_bytes};
  int64_t widest_mixer = 0;
  int64_t widest_mlp = 0;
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
      cost.gemm_flops += 2 * uses * static_cast<double>(elements);
    }
    cost.mixing_flops += static_cast<double>(tokens * mixing_flops(config, layer, tokens));
    widest_mixer = std::max(widest_mixer, mixer_width(config, layer));
    widest_mlp = std::max(widest_mlp, mlp_width(config, layer, precision == ops::Precision::kFp8));
  }
  cost.activation_bytes = tokens * (4 * config.hidden + widest_mixer + widest_mlp) * element_bytes;
  return cost;
}

}  // namespace blockdraft
