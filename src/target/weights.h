// A target's weights, and the map from a checkpoint's tensors to them.
#pragma once

#include <optional>
#include <variant>

#include "ops/moe/experts.h"
#include "ops/rowwise/norm.h"
#include "target/config.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

/// The two tables that a drafter borrows from its target.
struct Vocabulary {
  Tensor embedding;  // [V, H]
  ops::Linear head;  // [V, H]
};

struct AttentionWeights {
  ops::Linear qkv;  // with gated attention, each query head is followed by its gate
  ops::Norm q_norm;
  ops::Norm k_norm;
  ops::Linear out;
};

struct DeltaNetWeights {
  ops::Linear qkvz;
  ops::Linear ab;  // apart, because FP8 checkpoints keep it wide
  ops::DeltaWeights rule;
  ops::Linear out;
};

struct MlpWeights {
  ops::Linear gate_up;
  ops::Linear down;
};

struct MixtureWeights {
  ops::Linear router;
  ops::Experts experts;
  std::optional<MlpWeights> shared;
  ops::Linear shared_gate;
};

struct LayerWeights {
  ops::Norm mixer_norm;
  std::variant<AttentionWeights, DeltaNetWeights> mixer;
  ops::Norm mlp_norm;
  std::variant<MlpWeights, MixtureWeights> mlp;
};

Vocabulary read_vocabulary(WeightSource& source, const TargetConfig& config, bool tied);
LayerWeights read_layer(WeightSource& source, const TargetConfig& config, int64_t layer);
ops::Norm read_final_norm(WeightSource& source, const TargetConfig& config);

}  // namespace blockdraft
