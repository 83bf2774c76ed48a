#include "drafter/io/layout.h"

#include "drafter/io/backbone.h"
#include "drafter/io/dialects.h"
#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

/// Fine-tunes add a few tokens, or drop the rows that pad the embedding. Another tokenizer differs by more.
bool is_resized(int64_t vocabulary, const TargetInfo& target) {
  return 10 * std::abs(vocabulary - target.vocabulary) <= vocabulary;
}

void write_files(const Path& folder, Json file, const DrafterConfig& config, const Buckets& weights,
                 const Reductions& reductions) {
  std::filesystem::create_directories(folder);
  write_safetensors(folder / "model.safetensors", io::tensors_to_store(config, weights, reductions),
                    {{"format", "pt"}, {"blockdraft_settings", served_settings(config, reductions).dump()}});
  const Json keys = reductions.keys();
  file.update(keys);
  if (file.contains("dflash_config")) file["dflash_config"].update(keys);
  write_json(folder / "config.json", file);
}

}  // namespace

DrafterConfig read_initial_config(const Path& folder, const TargetInfo& target) {
  const Config file = io::read_config_file(folder);
  const std::string drafter = concat("The drafter ", folder.string());
  require(file.get("blockdraft_format_version", io::kFormatVersion) <= io::kFormatVersion, file.origin(),
          " was written by a newer blockdraft. Upgrade to read it.");
  DrafterConfig config = is_speculators(file) ? read_speculators_config(file) : read_zlab_config(file, target);
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    io::refuse_if(!config.variant->spec().has_architecture(name), file, concat("the architecture ", name));
  }
  io::refuse_if(std::filesystem::exists(folder / "mask_embedding.pt"), file, "a mask embedding (mask_embedding.pt)");
  io::refuse_if(file.size("target_hidden_size", config.hidden) != config.hidden, file,
                "a target_hidden_size of its own");
  io::refuse_if(
      file.size("draft_vocab_size", config.vocabulary) != config.vocabulary && config.variant->candidates() > 0, file,
      concat("a reduced draft vocabulary with ", config.variant->spec().title));
  if (is_resized(config.vocabulary, target)) config.vocabulary = target.vocabulary;

  DrafterConfig with_any_mask = config;
  with_any_mask.mask_token = 0;
  with_any_mask.check_against(target, drafter);
  config.target_layers = target.layers;
  return config;
}

DrafterConfig read_drafter_config(const Path& folder, const TargetInfo& target) {
  DrafterConfig config = read_initial_config(folder, target);
  config.check_against(target, concat("The drafter ", folder.string()));
  return config;
}

void read_initial_weights(const Path& folder, const TargetInfo& target, const Buckets& weights) {
  const DrafterConfig config = read_initial_config(folder, target);
  read_drafter_weights(folder, config, weights);
  for (const auto& [name, weight] : view_by_name(config, weights)) {
    if (name == "norm.weight") weight.mul_(config.scales.logits);
    if (name.ends_with("hidden_projection.weight")) weight.div_(config.scales.logits);  // it reads that norm too
  }
}

Json served_settings(const DrafterConfig& config, const Reductions& reductions) {
  Json settings = {{"taps", config.taps},
                   {"rope_theta", config.rope_theta},
                   {"mask_token", config.mask_token},
                   {"block_size", config.block_size},
                   {"arch", config.variant->name()}};
  if (config.rope_scaling.type != RopeScaling::kNone) settings["rope_scaling"] = config.rope_scaling.to_json();
  if (config.shifted() != config.variant->spec().shifted) settings["unshifted"] = true;
  if (const Json scales = io::scale_keys(config.scales); !scales.empty()) settings["scales"] = scales;
  if (reductions.draft_tokens.defined()) settings["draft_vocabulary"] = reductions.draft_tokens.size(0);
  for (const ops::Visibility& layer : config.layers) {
    settings["windows"].push_back(layer.window);
    settings["causal"].push_back(layer.causal);
  }
  return settings;
}

void write_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target, const Buckets& weights,
                   const Reductions& reductions) {
  write_files(folder, zlab_config(config, target), config, weights, reductions);
}

void write_speculators_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target,
                               const Verifier& verifier, const Buckets& weights, const Reductions& reductions) {
  write_files(folder, speculators_config(config, target, verifier), config, weights, reductions);
}

}  // namespace blockdraft
