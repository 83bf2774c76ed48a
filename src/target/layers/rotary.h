// Rotary frequencies from a transformers config, in either spelling of its keys.
#pragma once

#include <vector>

#include "base/json.h"
#include "ops/rowwise/rope.h"
#include "target/rope_scaling.h"

namespace blockdraft {

struct RotaryConfig {
  double theta = 0;
  std::vector<float> frequencies;  // one for each rotated pair
  RopeScaling scaling;
  double score_scale = 1;  // of every score, for whole heads. Queries and keys each take its root, in fp32
  ops::ScaleGrowth growth;

  /// For `rotated` elements of a head.
  static RotaryConfig of(double theta, const RopeScaling& scaling, int64_t rotated);
  /// Plain, linear, llama3 or YaRN. "partial_rotary_factor" counts only if the model is `partial`.
  static RotaryConfig parse(const Config& config, int64_t head_size, int64_t max_positions, bool partial = false);

  /// For layers with no RoPE. It keeps `score_scale`.
  RotaryConfig without_rotation() const;
  bool is_finite() const;
  ops::Rotary on(at::Device device) const;
};

}  // namespace blockdraft
