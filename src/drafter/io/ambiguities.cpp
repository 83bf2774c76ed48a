#include "drafter/io/ambiguities.h"

#include "drafter/io/speculators.h"

namespace blockdraft {

Ambiguities find_ambiguities(const Config& file) {
  const Config model = is_speculators(file) ? speculators_backbone(file) : file;
  const Config rope = rope_section(model);
  const Json nested = file.get("dflash_config", Json());  // unchecked so far in the speculators layout
  const Config dflash(nested.is_object() ? nested : Json::object(), file.origin());

  Ambiguities found{
      .lacks_rope_theta = !model.has("rope_theta") && !rope.has("rope_theta"),
      .lacks_block_size = !file.has("block_size") && !dflash.has("block_size"),
      .lacks_taps = !is_speculators(file) && !file.has("target_layer_ids") && !dflash.has("target_layer_ids"),
      .has_mrope_section = rope.values().contains("mrope_section")};
  const auto compare = [&](const Config& outer, const std::string& key, const Config& inner, const char* section,
                           const std::string& inner_key) {
    if (!outer.has(key) || !inner.has(inner_key) || outer.values()[key] == inner.values()[inner_key]) return;
    found.contradictions.push_back(
        {key, outer.values()[key], concat(section, ".", inner_key), inner.values()[inner_key]});
  };
  compare(model, "rope_theta", rope, "rope_parameters", "rope_theta");
  compare(file, "is_causal", dflash, "dflash_config", "causal");
  for (const char* key : {"block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale",
                          "output_multiplier", "final_logit_softcapping"}) {
    compare(file, key, dflash, "dflash_config", key);
  }
  return found;
}

}  // namespace blockdraft
