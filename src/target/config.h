// What a target's config.json says, in one form for every family.
#pragma once

#include <algorithm>

#include "target/formats/weight_map.h"
#include "target/info.h"
#include "target/layers/layer.h"
#include "target/layers/rotary.h"
#include "target/vocabulary.h"

namespace blockdraft {

/// Attention layers that cache alike: all the sliding ones, or all the full ones.
struct KvGroup {
  int64_t layers = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;

  /// Of one token's keys in one layer.
  int64_t width() const { return kv_heads * head_size; }
};

struct TargetConfig : TargetInfo {
  std::vector<LayerSpec> layer_specs;
  std::vector<RotaryConfig> rotaries;  // each attention layer names one by its index
  NormSpec final_norm;
  bool normed_embedding = false;  // by an RMSNorm with no gain
  double embedding_scale = 1;     // is rounded to the weights' type
  LogitCap logits;
  ops::WeightFormat::Encoding stored_as = ops::WeightFormat::kDense;  // the layers' matrices, in the checkpoint
  double packed_expert_bytes = 0;  // for each weight with its share of the scales, if experts stay in four bits
  WeightMap weight_map;

  /// How many layers mix tokens with a `Mixer`, such as AttentionSpec.
  template <class Mixer>
  int64_t layers_with() const {
    return std::ranges::count_if(layer_specs, [](const LayerSpec& spec) { return std::get_if<Mixer>(&spec.mixer); });
  }
  /// How many earlier layers have the same kind of mixer as `layer`, which is its place in that kind's cache. Sliding
  /// and full attention are two kinds.
  int64_t index_in_kind(int64_t layer) const;
  KvGroup kv_group(bool sliding) const;
  /// That of every Gated DeltaNet layer, or zeros if there is none.
  ops::DeltaShape delta_shape() const;

  /// Refuses, by name, any architecture or feature that is not implemented.
  static TargetConfig parse(const Config& config);
  static TargetConfig read(const Path& folder);
};

}  // namespace blockdraft
