#include "drafter/io/speculators.h"

#include <algorithm>

#include "drafter/io/backbone.h"
#include "drafter/variants/variant.h"

namespace blockdraft {

Verifier Verifier::read(std::string name, const Path& target_folder) {
  return {std::move(name), Config::read(target_folder / "config.json").get("architectures", Json::array())};
}

bool is_speculators(const Config& file) { return file.has("speculators_model_type"); }

Config speculators_backbone(const Config& file) { return file.section("transformer_layer_config"); }

DrafterConfig read_speculators_config(const Config& file) {
  const auto algorithm = file.get<std::string>("speculators_model_type");
  const auto variant = make_variant(algorithm, file);
  io::refuse_if(!variant, file, concat("the algorithm ", algorithm));
  io::refuse_other_computations(file, *variant);
  const Config model = speculators_backbone(file);
  for (const Config& keys : {file, model}) io::refuse_scales(keys, "in the speculators layout");
  DrafterConfig config = io::read_backbone(model, variant);
  config.block_size = file.size("block_size", 8);
  config.mask_token = io::read_mask_token(file);
  config.taps = io::read_taps(file, "aux_hidden_state_layer_ids", kHiddenStateOffset);
  if (file.get("sliding_window_non_causal", variant->spec().speculators_non_causal)) io::set_causal(config, false);
  // A converted z-lab drafter keeps this key, and vLLM obeys it.
  if (model.has("is_causal")) io::set_causal(config, model.get<bool>("is_causal"));
  return config;
}

Json speculators_config(const DrafterConfig& config, const TargetInfo& target, const Verifier& verifier) {
  const VariantSpec& spec = config.variant->spec();
  std::vector<int64_t> hidden_states = config.taps;
  for (int64_t& state : hidden_states) state += kHiddenStateOffset;
  const Json proposal = {{"proposal_type", "greedy"}, {"speculative_tokens", config.drafts()}};
  Json file = {
      {"speculators_model_type", spec.name},
      {"architectures", Json::array({spec.speculators_architecture})},
      {"blockdraft_format_version", io::kFormatVersion},
      {"dtype", io::kStoredDtype},
      {"transformer_layer_config", io::backbone_config(config, target)},
      {"aux_hidden_state_layer_ids", hidden_states},
      {"block_size", config.block_size},
      {"mask_token_id", config.mask_token},
      {"draft_vocab_size", config.vocabulary},
      {"sliding_window_non_causal", std::ranges::none_of(config.layers, &ops::Visibility::causal)},
      {"sample_from_anchor", config.shifted()},
      {"speculators_config",
       {{"algorithm", spec.name},
        {"proposal_methods", Json::array({proposal})},
        {"default_proposal_method", "greedy"},
        {"verifier", {{"name_or_path", verifier.name}, {"architectures", verifier.architectures}}}}},
  };
  file.update(config.variant->keys());
  return file;
}

}  // namespace blockdraft
