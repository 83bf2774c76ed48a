#include "target/cost.h"

#include <algorithm>
#include <cmath>

#include <c10/util/accumulate.h>

#include "target/weights.h"

namespace blockdraft {

int64_t vocabulary_bytes(const TargetInfo& target, ops::Precision precision) {
  return (target.tied_embeddings ? 1 : 2) * target.vocabulary * target.hidden * ops::element_bytes(precision);
}

TargetCost target_cost(const TargetConfig& config, ops::Precision precision, int64_t layers, int64_t tokens) {
  const int64_t element_bytes = ops::element_bytes(precision);
  const SublayerLoad load{tokens, config.hidden, precision == ops::Precision::kFp8};
  const auto bytes_in = [&](Storage storage) -> double {
    if (storage == Storage::kFp32) return 4;
    if (storage == Storage::kExperts && config.packed_expert_bytes > 0) return config.packed_expert_bytes;
    return may_be_quantised(storage) && load.in_fp8 ? 1 : static_cast<double>(element_bytes);
  };
  const auto cost_of = [&](const auto& sublayer) { return sublayer.cost(load); };

  TargetCost cost{.vocabulary_bytes = vocabulary_bytes(config, precision)};
  int64_t largest_mixer = 0;
  int64_t largest_mlp = 0;
  for (int64_t layer = 0; layer < std::min(layers, config.layers); ++layer) {
    const SublayerCost mixer = std::visit(cost_of, config.layer_specs[layer].mixer);
    const SublayerCost mlp = std::visit(cost_of, config.layer_specs[layer].mlp);
    Inventory inventory;
    read_layer(inventory, config, layer);
    int64_t multiplied = -mlp.unused_weights;
    for (const auto& [spec, storage] : inventory.entries()) {
      const int64_t elements = c10::multiply_integers(spec.shape);
      cost.layer_bytes += std::llround(static_cast<double>(elements) * bytes_in(storage));
      multiplied += spec.shape.size() == 2 ? elements : 0;
    }
    cost.gemm_flops += 2 * static_cast<double>(tokens) * static_cast<double>(multiplied);
    cost.mixing_flops += static_cast<double>(tokens * mixer.mixing_flops);
    largest_mixer = std::max(largest_mixer, mixer.activations);
    largest_mlp = std::max(largest_mlp, mlp.activations);
  }
  // The allocator keeps the mixer's memory while the MLP runs, so the two add up.
  const int64_t streams = load.in_fp8 ? 3 : 4;  // as wide as the residual; a norm's result in FP8 reuses freed memory
  cost.activation_bytes = tokens * (streams * config.hidden + largest_mixer + largest_mlp) * element_bytes;
  return cost;
}

}  // namespace blockdraft
