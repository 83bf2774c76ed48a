// The facts about a target that a drafter and its training need, whoever runs the target.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "target/rope_scaling.h"

namespace blockdraft {

struct TargetInfo {
  std::string family;  // transformers' "model_type"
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
  bool hybrid = false;  // some layers have a recurrent state in place of attention
  bool tied_embeddings = false;
  std::vector<int32_t> stop_tokens;   // of config.json and generation_config.json; may be empty
  std::vector<int32_t> named_tokens;  // every id that those files give a meaning: stop, pad, begin, image
  RopeScaling rope_scaling;
};

}  // namespace blockdraft
