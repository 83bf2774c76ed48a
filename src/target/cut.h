// Where to cut a target between its layers, worked out from its config alone.
#pragma once

#include "target/stage.h"

namespace blockdraft {

/// What some layers take as a stage.
struct StageCost {
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;  // of one pass
  int64_t key_value_bytes = 0;   // of one token, in the layers that keep every token's
  double gemm_flops = 0;
  double mixing_flops = 0;
};

/// Gives the cost of any range of layers at once.
class LayerCosts {
 public:
  /// For passes of `tokens`. `keeps_fp8_blocks` says whether a checkpoint's FP8 weights stay so on the device.
  LayerCosts(const TargetConfig& config, ops::Precision precision, bool keeps_fp8_blocks, int64_t tokens);

  /// The activations are those of the model's largest layer.
  StageCost of(LayerRange layers) const {
    const StageCost& before = sums_[layers.first];
    const StageCost& after = sums_[layers.end];
    return {after.weight_bytes - before.weight_bytes, layers.size() > 0 ? sums_.back().activation_bytes : 0,
            after.key_value_bytes - before.key_value_bytes, after.gemm_flops - before.gemm_flops,
            after.mixing_flops - before.mixing_flops};
  }

 private:
  std::vector<StageCost> sums_{1};  // of the first 0, 1, 2 ... layers
};

/// The precision in which the layers' matrices are held.
ops::Precision held_precision(const TargetConfig& config, ops::Precision precision, bool keeps_fp8_blocks);

/// The devices in a name such as "cuda:0+cuda:1". `find` looks up each of them.
std::vector<at::Device> parse_stages(const std::string& name,
                                     const std::function<at::Device(const std::string&)>& find);
std::string name_of_stages(std::span<const at::Device> devices);

/// Gives each stage at least one layer, so that the largest `load` is least. A load must not fall as its range grows.
std::vector<LayerRange> balance_layers(int64_t layers, int64_t stages,
                                       const std::function<double(int64_t stage, LayerRange)>& load);

/// For decoding: each stage fills about the same share of its device's `free_bytes`. The first holds the vocabulary.
std::vector<LayerRange> cut_by_memory(const LayerCosts& costs, const TargetConfig& config, ops::Precision precision,
                                      std::span<const int64_t> free_bytes);

}  // namespace blockdraft
