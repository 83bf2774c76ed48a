#include "drafter/io/zlab.h"

#include "drafter/io/backbone.h"
#include "drafter/variants/variant.h"

namespace blockdraft {

DrafterConfig read_zlab_config(const Config& file, const TargetInfo& target) {
  const VariantSpec* successor = find_successor(file.get<std::vector<std::string>>("architectures", {}));
  require(file.has("dflash_config") || successor != nullptr, file.origin(),
          " is not a DFlash drafter in the z-lab or speculators layout: it has no \"dflash_config\".");
  // The drafter's own keys may also stand at the top level. Those of "dflash_config" win.
  const Config dflash = file.section("dflash_config");
  const auto holder_of = [&](const char* key) -> const Config& { return dflash.has(key) ? dflash : file; };
  Json keys = file.values();
  keys.update(dflash.values());
  const auto variant = successor != nullptr ? make_variant(successor->name, {keys, file.origin()}) : plain_dflash();
  io::refuse_other_computations(dflash, *variant);
  Json backbone = file.values();
  if (!file.has("vocab_size")) backbone["vocab_size"] = target.vocabulary;  // Meta's drafter states none
  DrafterConfig config = io::read_backbone({backbone, file.origin()}, variant);
  config.block_size = holder_of("block_size").size("block_size", 16);
  config.mask_token = io::read_mask_token(holder_of("mask_token_id"));
  config.target_layers = holder_of("num_target_layers").size("num_target_layers", target.layers);
  const Config& tapping = holder_of("target_layer_ids");
  config.taps = tapping.has("target_layer_ids") ? io::read_taps(tapping, "target_layer_ids", 0)
                                                : default_taps(target.layers, std::ssize(config.layers));
  if (variant->spec().shifted) io::refuse_scales({keys, file.origin()}, concat("with ", variant->spec().title));
  config.scales = io::read_scales({keys, file.origin()});
  if (dflash.has("causal")) io::set_causal(config, dflash.get<bool>("causal"));
  if (file.has("is_causal")) io::set_causal(config, file.get<bool>("is_causal"));

  const int64_t window = file.size("sliding_window", 1);
  require(dflash.size("swa_window_size", window) == window || !file.has("sliding_window"), file.origin(),
          " has two windows, and engines differ in which they take. Remove \"swa_window_size\" or make it equal.");
  return config;
}

Json zlab_config(const DrafterConfig& config, const TargetInfo& target) {
  const Variant& variant = *config.variant;
  Json file = io::backbone_config(config, target);
  file.update({{"architectures", Json::array({variant.spec().zlab_architecture})},
               {"blockdraft_format_version", io::kFormatVersion},
               {"sample_from_anchor", config.shifted()},
               {"num_target_layers", config.target_layers},
               {"block_size", config.block_size}});
  Json dflash = {
      {"block_size", config.block_size}, {"mask_token_id", config.mask_token}, {"target_layer_ids", config.taps}};
  dflash.update(variant.keys());
  if (!variant.keys().empty()) file.update(dflash);  // engines look for some variants' keys at the top level
  if (file.contains("is_causal")) dflash["causal"] = file["is_causal"];
  // Without the key, llama.cpp's converter would give the drafter Gemma's own scale.
  if (target.family.starts_with("gemma")) dflash[io::kEmbeddingScaleKey] = 1.0;
  dflash.update(io::scale_keys(config.scales));
  file["dflash_config"] = dflash;
  return file;
}

}  // namespace blockdraft
