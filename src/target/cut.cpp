#include "target/cut.h"

#include <cmath>
#include <ranges>

#include "target/cost.h"

namespace blockdraft {

ops::Precision held_precision(const TargetConfig& config, ops::Precision precision, bool keeps_fp8_blocks) {
  const bool stays_in_fp8 =
      config.stored_as == ops::WeightFormat::kFp8Blocks && keeps_fp8_blocks && precision != ops::Precision::kFp32;
  return stays_in_fp8 ? ops::Precision::kFp8 : precision;
}

LayerCosts::LayerCosts(const TargetConfig& config, ops::Precision precision, bool keeps_fp8_blocks, int64_t tokens) {
  const ops::Precision held = held_precision(config, precision, keeps_fp8_blocks);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const TargetConfig alone = with_only({layer, layer + 1}, config);
    const TargetCost own = target_cost(alone, held, 1, tokens);
    const int64_t key_value_bytes = 2 * alone.kv_group(/*sliding=*/false).width() * ops::element_bytes(precision);
    const StageCost before = sums_.back();
    sums_.push_back({before.weight_bytes + own.layer_bytes, std::max(before.activation_bytes, own.activation_bytes),
                     before.key_value_bytes + key_value_bytes, before.gemm_flops + own.gemm_flops,
                     before.mixing_flops + own.mixing_flops});
  }
}

std::vector<at::Device> parse_stages(const std::string& name,
                                     const std::function<at::Device(const std::string&)>& find) {
  if (name.find('+') == std::string::npos) return {find(name)};
  std::vector<at::Device> devices;
  for (const auto part : std::views::split(name, '+')) {
    std::string device;
    std::istringstream(std::string(part.begin(), part.end())) >> device;
    require(!device.empty(), "--target-devices needs a device on each side of a +, as in cuda:0+cuda:1, not \"", name,
            "\".");
    devices.push_back(find(device));
    require(devices.back().type() == devices.front().type(), "A target cannot be cut over both the CPU and GPUs, as ",
            name, " asks.");
  }
  return devices;
}

std::string name_of_stages(std::span<const at::Device> devices) { return join(devices, "+"); }

std::vector<LayerRange> balance_layers(int64_t layers, int64_t stages,
                                       const std::function<double(int64_t stage, LayerRange)>& load) {
  require(stages <= layers, "A target of ", layers, " layers cannot be cut over ", stages, " devices.");
  // For each count of layers, the best way to give them to the stages so far.
  struct Best {
    double most = INFINITY;
    int64_t first = 0;  // of the last of those stages
  };
  std::vector<std::vector<Best>> best(stages, std::vector<Best>(layers + 1));
  for (int64_t end = 1; end <= layers; ++end) best[0][end].most = load(0, {0, end});
  for (int64_t stage = 1; stage < stages; ++stage) {
    for (int64_t end = stage + 1; end <= layers; ++end) {
      Best& found = best[stage][end];
      for (int64_t first = end - 1; first >= stage; --first) {
        const double own = load(stage, {first, end});
        if (own > found.most) break;
        const double most = std::max(own, best[stage - 1][first].most);
        if (most < found.most) found = {most, first};
      }
    }
  }
  std::vector<LayerRange> ranges(stages);
  for (int64_t stage = stages - 1, end = layers; stage >= 0; end = ranges[stage--].first) {
    ranges[stage] = {best[stage][end].first, end};
  }
  return ranges;
}

std::vector<LayerRange> cut_by_memory(const LayerCosts& costs, const TargetConfig& config, ops::Precision precision,
                                      std::span<const int64_t> free_bytes) {
  return balance_layers(config.layers, std::ssize(free_bytes), [&](int64_t stage, LayerRange layers) {
    const int64_t bytes = costs.of(layers).weight_bytes + (stage == 0 ? vocabulary_bytes(config, precision) : 0);
    return static_cast<double>(bytes) / static_cast<double>(std::max<int64_t>(free_bytes[stage], 1));
  });
}

}  // namespace blockdraft
