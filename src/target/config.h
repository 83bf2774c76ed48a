// What a target's config.json says, in one form for every family.
#pragma once

#include <algorithm>

#include "target/info.h"
#include "target/layers/layer.h"
#include "target/layers/rotary.h"
#include "target/vocabulary.h"

namespace blockdraft {

struct TargetConfig : TargetInfo {
  std::vector<LayerSpec> layer_specs;
  std::vector<RotaryConfig> rotaries;  // each attention layer names one by its index
  NormSpec final_norm;
  bool normed_embedding = false;  // by an RMSNorm with no gain
  LogitCap logits;
  ops::WeightFormat::Encoding stored_as = ops::WeightFormat::kDense;  // the layers' matrices, in the checkpoint

  /// How many layers mix tokens with a `Mixer`, such as AttentionSpec.
  template <class Mixer>
  int64_t layers_with() const {
    return std::ranges::count_if(layer_specs, [](const LayerSpec& spec) { return std::get_if<Mixer>(&spec.mixer); });
  }
  /// How many earlier layers have the same kind of mixer as `layer`: its place in that kind's cache.
  int64_t index_in_kind(int64_t layer) const;
  /// That of every Gated DeltaNet layer, or zeros if there is none.
  ops::DeltaShape delta_shape() const;

  /// Refuses, by name, any architecture or feature that is not implemented.
  static TargetConfig parse(const Config& config);
  static TargetConfig read(const Path& folder);
};

}  // namespace blockdraft
