// What a target's config.json says, in one form for every family.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace blockdraft {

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
  double rope_theta = 0;
  bool tied_embeddings = false;
  std::vector<int32_t> stop_tokens;   // of config.json and generation_config.json; may be empty
  std::vector<int32_t> named_tokens;  // every id that those files give a meaning: stop, pad, begin, image

  /// Refuses, by name, any architecture or feature that is not implemented.
  static TargetConfig parse(const Config& config);
  static TargetConfig read(const Path& folder);
};

}  // namespace blockdraft
