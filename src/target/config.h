// What a target's config.json says, in one form for every family.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/json.h"
#include "ops/recurrent/gated_delta.h"
#include "target/layers/rotary.h"

namespace blockdraft {

enum class Mixing { kAttention, kDelta };

struct MixtureConfig {
  std::vector<bool> routed;  // of each layer
  int64_t experts = 0;
  int64_t chosen = 0;  // for each token
  int64_t expert_width = 0;
  int64_t shared_width = 0;  // 0 without a shared expert
  bool renormalise = false;  // the chosen experts' weights sum to 1
};

struct TargetConfig {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t mlp_width = 0;  // for a mixture of experts, the width that one token passes through
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t max_positions = 0;
  double norm_eps = 0;
  bool tied_embeddings = false;
  std::vector<int32_t> stop_tokens;   // of config.json and generation_config.json; may be empty
  std::vector<int32_t> named_tokens;  // every id that those files give a meaning: stop, pad, begin, image

  std::vector<Mixing> mixing;  // of each layer
  ops::DeltaShape delta;       // zeros if no layer has a Gated DeltaNet
  MixtureConfig mixture;
  RotaryConfig rotary;
  int64_t dense_width = 0;  // of the MLPs that are not routed
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool norms_plus_one = false;
  bool gated_attention = false;
  bool stored_in_fp8 = false;

  int64_t layers_of(Mixing kind) const { return std::ranges::count(mixing, kind); }
  /// How many earlier layers mix tokens as `layer` does: its place in a cache.
  int64_t index_in_kind(int64_t layer) const {
    return std::count(mixing.begin(), mixing.begin() + layer, mixing[layer]);
  }

  /// Refuses, by name, any architecture or feature that is not implemented.
  static TargetConfig parse(const Config& config);
  static TargetConfig read(const Path& folder);
};

}  // namespace blockdraft
