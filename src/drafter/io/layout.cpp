#include "drafter/io/layout.h"

#include <ATen/ops/isfinite.h>

#include "drafter/io/backbone.h"
#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

/// A drafter may ship copies of the target's embedding and head. The target's own are used instead, as in `dflash`,
/// `speculators` and SGLang.
void drop_borrowed_tensors(NamedTensors& stored, const DrafterConfig& config, const Path& folder) {
  for (const std::string name : {"embed_tokens.weight", "lm_head.weight", "d2t", "t2d"}) {
    const auto entry = stored.extract(name);
    if (entry.empty()) continue;
    const Tensor& tensor = entry.mapped();
    const bool whole = tensor.dim() > 0 && tensor.size(0) == config.vocabulary;
    require(whole && (name != "d2t" || !tensor.any().item<bool>()), "The drafter ", folder.string(),
            " has a vocabulary of its own (", name, "), which blockdraft does not implement.");
  }
}

void write_weights(const Path& folder, const DrafterConfig& config, const Buckets& weights) {
  NamedTensors tensors = view_by_name(config, weights);
  for (auto& [name, tensor] : tensors) tensor = tensor.cpu().to(at::kBFloat16);
  std::filesystem::create_directories(folder);
  write_safetensors(folder / "model.safetensors", tensors,
                    {{"format", "pt"}, {"blockdraft_settings", served_settings(config).dump()}});
}

}  // namespace

DrafterConfig read_drafter_config(const Path& folder, const TargetInfo& target) {
  const Config file = Config::read(folder / "config.json");
  require(file.get("blockdraft_format_version", io::kFormatVersion) <= io::kFormatVersion, file.origin(),
          " was written by a newer blockdraft. Upgrade to read it.");
  DrafterConfig config = is_speculators(file) ? read_speculators_config(file) : read_zlab_config(file, target);
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    io::refuse_if(!config.variant->spec().has_architecture(name), file, concat("the architecture ", name));
  }
  io::refuse_if(std::filesystem::exists(folder / "mask_embedding.pt"), file, "a mask embedding (mask_embedding.pt)");
  io::refuse_if(file.size("target_hidden_size", config.hidden) != config.hidden, file,
                "a target_hidden_size of its own");
  io::refuse_if(file.size("draft_vocab_size", config.vocabulary) != config.vocabulary, file,
                "a reduced draft vocabulary");
  config.check_against(target, concat("The drafter ", folder.string()));
  config.target_layers = target.layers;
  return config;
}

void read_drafter_weights(const Path& folder, const DrafterConfig& config, const Buckets& weights) {
  NamedTensors stored = read_model_tensors(folder);
  for (const auto& [name, weight] : view_by_name(config, weights)) {
    const auto entry = stored.extract(name);
    require(!entry.empty(), "The drafter ", folder.string(), " lacks the tensor ", name, ".");
    require(entry.mapped().sizes() == weight.sizes(), "In the drafter ", folder.string(), ", ", name, " is ",
            entry.mapped().sizes(), ", but its config.json needs ", weight.sizes(), ".");
    require(entry.mapped().is_floating_point() && entry.mapped().element_size() > 1, "In the drafter ", folder.string(),
            ", ", name, " is quantised (", entry.mapped().scalar_type(), "). Use its bf16 release.");
    require(at::isfinite(weight.copy_(entry.mapped())).all().item<bool>(), "In the drafter ", folder.string(), ", ",
            name, " holds NaN or infinity. Export an earlier checkpoint.");
  }
  drop_borrowed_tensors(stored, config, folder);
  if (!stored.empty()) refuse("The drafter ", folder.string(), " has the unknown tensor ", stored.begin()->first, ".");
}

void read_initial_weights(const Path& folder, const TargetInfo& target, const Buckets& weights) {
  const DrafterConfig config = read_drafter_config(folder, target);
  read_drafter_weights(folder, config, weights);
  for (const auto& [name, weight] : view_by_name(config, weights)) {
    if (name == "norm.weight") weight.mul_(config.scales.logits);
    if (name.ends_with("hidden_projection.weight")) weight.div_(config.scales.logits);  // it reads that norm too
  }
}

Json served_settings(const DrafterConfig& config) {
  Json settings = {{"taps", config.taps},
                   {"rope_theta", config.rope_theta},
                   {"mask_token", config.mask_token},
                   {"block_size", config.block_size},
                   {"arch", config.variant->name()}};
  if (config.rope_scaling.type != RopeScaling::kNone) settings["rope_scaling"] = config.rope_scaling.to_json();
  if (config.shifted() != config.variant->spec().shifted) settings["unshifted"] = true;
  if (const Json scales = io::scale_keys(config.scales); !scales.empty()) settings["scales"] = scales;
  for (const ops::Visibility& layer : config.layers) {
    settings["windows"].push_back(layer.window);
    settings["causal"].push_back(layer.causal);
  }
  return settings;
}

void write_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target, const Buckets& weights) {
  write_weights(folder, config, weights);
  write_json(folder / "config.json", zlab_config(config, target));
}

void write_speculators_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target,
                               const Verifier& verifier, const Buckets& weights) {
  write_weights(folder, config, weights);
  write_json(folder / "config.json", speculators_config(config, target, verifier));
}

}  // namespace blockdraft
