#include "target/families/family.h"

namespace blockdraft {

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const std::span<const Family> families :
       {llama_families(), mistral_families(), muse_glimmer_families(), qwen_families(), qwen3_5_families()}) {
    for (const Family& family : families) {
      if (type == family.name || type == concat(family.name, "_text")) return family;
      known.push_back(family.name);
    }
  }
  refuse(config.origin(), ": the model type \"", type, "\" is not implemented. Choose a target of type ", join(known),
         ".");
}

}  // namespace blockdraft
