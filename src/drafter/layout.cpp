#include "drafter/layout.h"

#include <algorithm>
#include <cmath>

namespace blockdraft {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kFull = "full_attention";

void refuse_if(bool found, const Config& config, const std::string& feature) {
  require(!found, config.origin(), " uses ", feature, ", which blockdraft does not implement.");
}

double read_rope_theta(const Config& model) {
  const Config rope = model.section(model.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  refuse_if(type != "default", model, concat(type, " RoPE"));
  refuse_if(rope.get("partial_rotary_factor", model.get("partial_rotary_factor", 1.0)) != 1, model,
            "partial_rotary_factor");
  return rope.get("rope_theta", model.get("rope_theta", 1e4));
}

/// Sliding layers are causal within the block and full layers are not, as with no causality key.
std::vector<ops::Visibility> read_layers(const Config& model) {
  const int64_t count = model.size("num_hidden_layers");
  const bool slides = model.get("use_sliding_window", false);
  std::vector<std::string> types(count, kFull);
  if (slides && model.has("sliding_window")) {
    for (auto layer = std::max<int64_t>(model.get("max_window_layers", 28), 0); layer < count; ++layer) {
      types[layer] = kSliding;
    }
  }
  types = model.get("layer_types", types);
  require(std::ssize(types) == count, model.origin(), " has ", types.size(), " layer_types for ", count, " layers.");

  std::vector<ops::Visibility> layers;
  for (const std::string& type : types) {
    refuse_if(type != kSliding && type != kFull, model, concat("the layer type ", type));
    require(type == kFull || slides, model.origin(),
            " has sliding layers, but without \"use_sliding_window\": true engines disagree on their window.");
    layers.push_back({.window = type == kSliding ? model.size("sliding_window") : 0, .causal = type == kSliding});
  }
  return layers;
}

void set_causal(std::vector<ops::Visibility>& layers, bool causal) {
  for (ops::Visibility& layer : layers) layer.causal = causal;
}

/// The Qwen3 config that both layouts build on.
DrafterConfig read_backbone(const Config& model) {
  refuse_if(model.get<std::string>("hidden_act", "silu") != "silu", model, "a hidden_act other than silu");
  refuse_if(model.get("attention_bias", false), model, "attention_bias");
  return {.hidden = model.size("hidden_size"),
          .mlp_width = model.size("intermediate_size"),
          .heads = model.size("num_attention_heads"),
          .kv_heads = model.size("num_key_value_heads", model.size("num_attention_heads")),
          .head_size = model.size("head_dim", 128),
          .vocabulary = model.size("vocab_size"),
          .max_positions = model.size("max_position_embeddings", 32768),
          .norm_eps = model.get("rms_norm_eps", 1e-6),
          .rope_theta = read_rope_theta(model),
          .layers = read_layers(model)};
}

void refuse_other_variants(const Config& config) {
  for (const char* key : {"sample_from_anchor", "shift_label"}) {
    refuse_if(config.get(key, false), config, concat("shifted labels (", key, ")"));
  }
  for (const char* key : {"markov_rank", "projector_type", "selector_rank", "conv_kernel_size", "use_swa"}) {
    refuse_if(config.has(key) && config.values()[key] != false && config.values()[key] != 0, config, key);
  }
  for (const char* key : {"is_neox_style", "rope_is_neox_style"}) {
    refuse_if(!config.get(key, true), config, concat("interleaved RoPE (", key, ")"));
  }
  for (const char* key : {"input_embedding_scale", "output_multiplier", "logit_scale"}) {
    refuse_if(config.get(key, 1.0) != 1, config, key);
  }
  refuse_if(config.get("final_logit_softcapping", 0.0) != 0, config, "final_logit_softcapping");
}

DrafterConfig read_zlab(const Config& file, const TargetConfig& target) {
  require(file.has("dflash_config"), file.origin(),
          " is not a DFlash drafter in the z-lab or speculators layout: it has no \"dflash_config\".");
  const Config dflash = file.section("dflash_config");
  refuse_other_variants(dflash);
  DrafterConfig config = read_backbone(file);
  config.block_size = dflash.size("block_size", file.size("block_size", 16));
  config.mask_token = dflash.get<int32_t>("mask_token_id");
  config.target_layers = file.size("num_target_layers", target.layers);
  config.taps = dflash.get("target_layer_ids",
                           file.get("target_layer_ids", default_taps(target.layers, std::ssize(config.layers))));
  if (dflash.has("causal")) set_causal(config.layers, dflash.get<bool>("causal"));
  if (file.has("is_causal")) set_causal(config.layers, file.get<bool>("is_causal"));
  return config;
}

DrafterConfig read_speculators(const Config& file) {
  const auto algorithm = file.get<std::string>("speculators_model_type");
  refuse_if(algorithm != "dflash", file, concat("the algorithm ", algorithm));
  DrafterConfig config = read_backbone(file.section("transformer_layer_config"));
  config.block_size = file.size("block_size", 8);
  config.mask_token = file.get<int32_t>("mask_token_id");
  // This layout counts the embedding as hidden state 0.
  for (const int32_t state : file.get<std::vector<int32_t>>("aux_hidden_state_layer_ids")) {
    config.taps.push_back(int64_t{state} - 1);
  }
  if (file.get("sliding_window_non_causal", false)) set_causal(config.layers, false);
  return config;
}

}  // namespace

DrafterConfig read_drafter_config(const Path& folder, const TargetConfig& target) {
  const Config file = Config::read(folder / "config.json");
  require(file.get("blockdraft_format_version", kFormatVersion) <= kFormatVersion, file.origin(),
          " was written by a newer blockdraft. Upgrade to read it.");
  refuse_other_variants(file);
  DrafterConfig config = file.has("speculators_model_type") ? read_speculators(file) : read_zlab(file, target);
  refuse_if(file.size("draft_vocab_size", config.vocabulary) != config.vocabulary, file, "a reduced draft vocabulary");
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
    weight.copy_(entry.mapped());
  }
  for (const char* borrowed : {"embed_tokens.weight", "lm_head.weight", "d2t", "t2d"}) stored.erase(borrowed);
  if (!stored.empty()) refuse("The drafter ", folder.string(), " has the unknown tensor ", stored.begin()->first, ".");
}

Json zlab_config(const DrafterConfig& config, const TargetConfig& target) {
  std::vector<std::string> layer_types;
  int64_t window = 0;
  for (const ops::Visibility& layer : config.layers) {
    layer_types.emplace_back(layer.window > 0 ? kSliding : kFull);
    window = std::max(window, layer.window);
  }
  Json file = {
      {"architectures", {"DFlashDraftModel"}},
      {"model_type", "qwen3"},
      {"blockdraft_format_version", kFormatVersion},
      {"dtype", "bfloat16"},
      {"hidden_size", config.hidden},
      {"intermediate_size", config.mlp_width},
      {"hidden_act", "silu"},
      {"num_hidden_layers", config.layers.size()},
      {"num_attention_heads", config.heads},
      {"num_key_value_heads", config.kv_heads},
      {"head_dim", config.head_size},
      {"attention_bias", false},
      {"attention_dropout", 0.0},
      {"rms_norm_eps", config.norm_eps},
      {"vocab_size", config.vocabulary},
      {"tie_word_embeddings", false},
      {"bos_token_id", nullptr},
      {"eos_token_id", target.stop_tokens.empty() ? Json() : Json(target.stop_tokens.front())},
      {"max_position_embeddings", config.max_positions},
      {"rope_theta", config.rope_theta},
      {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", config.rope_theta}}},
      {"layer_types", layer_types},
      {"use_sliding_window", window > 0},
      {"sliding_window", window > 0 ? Json(window) : Json()},
      {"max_window_layers", config.layers.size()},
      {"num_target_layers", config.target_layers},
      {"block_size", config.block_size},
      {"dflash_config",
       {{"block_size", config.block_size}, {"mask_token_id", config.mask_token}, {"target_layer_ids", config.taps}}},
  };
  // Causal sliding layers beside bidirectional full ones can only be said by saying nothing.
  const bool causal = config.layers.front().causal;
  if (std::ranges::all_of(config.layers, [&](const ops::Visibility& layer) { return layer.causal == causal; })) {
    file["is_causal"] = file["dflash_config"]["causal"] = causal;
  }
  return file;
}

void write_drafter(const Path& folder, const DrafterConfig& config, const TargetConfig& target,
                   const Buckets& weights) {
  NamedTensors tensors = view_by_name(config, weights);
  for (auto& [name, tensor] : tensors) tensor = tensor.cpu().to(at::kBFloat16);
  std::filesystem::create_directories(folder);
  write_safetensors(folder / "model.safetensors", tensors);
  write_json(folder / "config.json", zlab_config(config, target));
}

std::vector<int64_t> default_taps(int64_t target_layers, int64_t count) {
  const auto last = std::max<int64_t>(target_layers - 2, 0);
  if (count == 1) return {std::min(target_layers / 2, last)};
  std::vector<int64_t> taps;
  for (int64_t i = 0; i < count; ++i) {
    const double place = 1 + static_cast<double>(i * (target_layers - 4)) / static_cast<double>(count - 1);
    taps.push_back(std::clamp<int64_t>(std::llrint(place), 0, last));  // ties go to the even layer
  }
  std::ranges::sort(taps);
  taps.erase(std::ranges::unique(taps).begin(), taps.end());  // a shallow target has too few layers
  return taps;
}

}  // namespace blockdraft
