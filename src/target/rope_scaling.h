// How a model slows its rotary frequencies, to reach past the length that it was first trained at.
#pragma once

#include "base/json.h"

namespace blockdraft {

/// The members have transformers' names and meanings.
struct RopeScaling {
  enum Type { kNone, kLinear, kLlama3, kYarn };

  Type type = kNone;
  double factor = 1;
  int64_t original_length = 0;
  double attention_factor = 1;  // of both cos and sin
  // Llama 3
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  // YaRN
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;

  /// With the paper's values for all else.
  static RopeScaling yarn(double factor, int64_t original_length);
  /// From a model's whole config. Refuses any other type.
  static RopeScaling parse(const Config& model, int64_t max_positions);
  /// The keys of "rope_parameters" but for the base, with no default left out.
  Json to_json() const;
};

/// The section that transformers takes the RoPE settings from. It may be empty.
Config rope_section(const Config& model);

}  // namespace blockdraft
