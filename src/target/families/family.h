// The families of models that can be targets. A family turns the keys of its config into a LayerSpec for each layer.
#pragma once

#include <span>
#include <string_view>

#include "target/config.h"

namespace blockdraft {

struct Family {
  std::string_view name;  // "model_type"; with "_text" appended, the language model saved alone
  /// Fills in `layer_specs`, `rotaries`, `final_norm` and `mlp_width`. The other sizes have been read.
  void (*describe)(const Config& keys, TargetConfig& target);
  std::string_view defaults;    // JSON: what transformers assumes for absent keys
  bool multimodal = false;      // the language model's keys may lie under "text_config"
  std::string_view outer_type;  // another "model_type", whose "text_config" may be of this family
  bool reads_per_layer_config = false;
  WeightMap weights;
};

// One for each file in this folder. A new one also joins the list in family.cpp.
std::span<const Family> gemma4_families();
std::span<const Family> gpt_oss_families();
std::span<const Family> llama_families();
std::span<const Family> mistral_families();
std::span<const Family> muse_glimmer_families();
std::span<const Family> qwen_families();
std::span<const Family> qwen3_5_families();

/// The family of `config`'s "model_type". Others are refused.
const Family& family_of(const Config& config);

}  // namespace blockdraft
