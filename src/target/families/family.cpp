#include "target/families/family.h"

namespace blockdraft {

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  const Json text_type = config.section("text_config").get("model_type", Json());
  std::vector<std::string_view> known;
  for (const std::span<const Family> families :
       {gemma4_families(), gpt_oss_families(), llama_families(), mistral_families(), muse_glimmer_families(),
        qwen_families(), qwen3_5_families()}) {
    for (const Family& family : families) {
      // A language model that names no type is of the first family that the outer type can hold.
      const bool is_inner = text_type.is_null() ? config.has("text_config") : text_type == family.name;
      if (!family.outer_type.empty() && type == family.outer_type && is_inner) return family;
      if (type == family.name || type == concat(family.name, "_text")) return family;
      known.push_back(family.name);
    }
  }
  refuse(config.origin(), ": the model type \"", type, "\"",
         text_type.is_null() ? "" : concat(" with a language model of ", text_type.dump().substr(0, 80)),
         " is not implemented. Choose a target of type ", join(known), ".");
}

}  // namespace blockdraft
