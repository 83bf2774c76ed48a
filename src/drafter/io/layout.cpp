#include "drafter/io/layout.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/isfinite.h>

#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

constexpr int kFormatVersion = 1;
constexpr int64_t kMaxLayers = 256;
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kFull = "full_attention";

/// Keys by which engines select another computation, each with the value that selects ours. Absence selects it too.
constexpr const char* kPlainDFlash = R"({
  "sample_from_anchor": false, "shift_label": false, "markov_rank": 0, "projector_type": null, "selector_rank": 0,
  "conv_kernel_size": 0, "use_hc": false, "use_aux_hidden_state": true, "use_swa": false, "attention_mode": "gqa",
  "attention_modes": null, "attention_bias": false, "attention_sink_bias": false, "add_swa_attention_sink_bias": false,
  "attention_value_scale": 1, "hidden_act": "silu", "use_gemma_norm": false, "is_neox_style": true,
  "rope_is_neox_style": true, "partial_rotary_factor": 1, "rope_dim": null, "no_rope_layers": [], "rope_type": "default",
  "input_embedding_scale": 1, "output_multiplier": 1, "logit_scale": 1, "final_logit_softcapping": 0,
  "has_own_lm_head": false, "quantization_config": null
})";

void refuse_if(bool found, const Config& config, const std::string& feature) {
  require(!found, config.origin(), " uses ", feature, ", which blockdraft does not implement.");
}

void refuse_other_variants(const Config& config, const Variant& variant = {}) {
  Json expected = Json::parse(kPlainDFlash);
  expected.update(variant.keys());
  for (const auto& [key, ours] : expected.items()) {
    if (!config.has(key)) continue;
    const Json& value = config.values()[key];
    refuse_if(value != ours, config, concat('"', key, "\": ", value.dump(-1, ' ', true).substr(0, 80)));
  }
}

/// In transformers' order of precedence.
double read_rope_theta(const Config& model) {
  const bool scaled = !model.section("rope_scaling").values().empty();
  const Config rope = model.section(scaled ? "rope_scaling" : "rope_parameters");
  refuse_other_variants(rope);
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  refuse_if(type != "default", model, concat(type, " RoPE"));
  refuse_if(rope.has(kSliding) || rope.has(kFull), model, "a RoPE for each layer type");
  const double theta = rope.get("rope_theta", model.get("rope_theta", 1e4));
  require(theta > 0, model.origin(), ": \"rope_theta\" must be positive.");
  return theta;
}

/// Sliding layers are causal within the block and full layers are not, as with no causality key.
std::vector<ops::Visibility> read_layers(const Config& model, bool qwen) {
  const int64_t count = model.size("num_hidden_layers");
  require(count <= kMaxLayers, model.origin(), " has ", count, " layers, and at most ", kMaxLayers, " are supported.");
  const bool switched_on = model.get("use_sliding_window", false);
  std::vector<std::string> types(count, kFull);
  if (qwen && switched_on && model.has("sliding_window")) {
    const auto first = std::clamp<int64_t>(model.get("max_window_layers", int64_t{28}), 0, count);
    std::fill(types.begin() + first, types.end(), kSliding);
  }
  types = model.get("layer_types", types);
  require(std::ssize(types) == count, model.origin(), " has ", types.size(), " layer_types for ", count, " layers.");

  std::vector<ops::Visibility> layers;
  for (const std::string& type : types) {
    refuse_if(type != kSliding && type != kFull, model, concat("the layer type ", type));
    require(type == kFull || switched_on || !qwen, model.origin(),
            " has sliding layers, but transformers discards their window. Add \"use_sliding_window\": true.");
    layers.push_back({.window = type == kSliding ? model.size("sliding_window") : 0, .causal = type == kSliding});
  }
  return layers;
}

void set_causal(std::vector<ops::Visibility>& layers, bool causal) {
  for (ops::Visibility& layer : layers) layer.causal = causal;
}

/// The transformers config that both layouts build on. The layers are Qwen3's even where the defaults are Llama's.
DrafterConfig read_backbone(const Config& model, const std::shared_ptr<const Variant>& variant) {
  refuse_other_variants(model, *variant);
  const auto type = model.get<std::string>("model_type", "qwen3");
  const bool qwen = type == "qwen3";
  refuse_if(!qwen && type != "llama", model, concat("the model type ", type));
  const int64_t hidden = model.size("hidden_size");
  const int64_t heads = model.size("num_attention_heads");
  const double norm_eps = model.get("rms_norm_eps", 1e-6);
  require(norm_eps >= 0, model.origin(), ": \"rms_norm_eps\" cannot be negative.");
  return {.hidden = hidden,
          .mlp_width = model.size("intermediate_size"),
          .heads = heads,
          .kv_heads = model.size("num_key_value_heads", heads),
          .head_size = model.size("head_dim", qwen ? 128 : std::max<int64_t>(hidden / heads, 1)),
          .vocabulary = model.size("vocab_size"),
          .max_positions = model.size("max_position_embeddings", 32768),
          .norm_eps = norm_eps,
          .rope_theta = read_rope_theta(model),
          .layers = read_layers(model, qwen),
          .variant = variant};
}

/// Stricter than Config::get, which takes 7.0: Python reads that as a float, and cannot index with it.
int32_t to_index(const Json& value, const Config& config, const std::string& key) {
  require(value.is_number_integer() && value == value.get<int32_t>(), config.origin(), ": \"", key, "\" cannot hold ",
          value.dump(-1, ' ', true).substr(0, 80), ".");
  return value.get<int32_t>();
}

int32_t read_mask_token(const Config& config) {
  return to_index(config.get<Json>("mask_token_id"), config, "mask_token_id");
}

/// `first_layer` is the number by which the key means the output of the target's first layer.
std::vector<int64_t> read_taps(const Config& config, const std::string& key, int64_t first_layer) {
  std::vector<int64_t> taps;
  for (const Json& id : config.get<std::vector<Json>>(key)) taps.push_back(to_index(id, config, key) - first_layer);
  return taps;
}

DrafterConfig read_zlab(const Config& file, const TargetConfig& target) {
  const std::string name = variant_named_by(file.get<std::vector<std::string>>("architectures", {}));
  require(file.has("dflash_config") || name != "dflash", file.origin(),
          " is not a DFlash drafter in the z-lab or speculators layout: it has no \"dflash_config\".");
  const Config dflash = file.section("dflash_config");
  const auto holder_of = [&](const char* key) -> const Config& { return dflash.has(key) ? dflash : file; };
  Json keys = file.values();
  keys.update(dflash.values());
  const auto variant = make_variant(name, {keys, file.origin()});
  refuse_other_variants(dflash, *variant);
  DrafterConfig config = read_backbone(file, variant);
  config.block_size = holder_of("block_size").size("block_size", 16);
  config.mask_token = read_mask_token(holder_of("mask_token_id"));
  config.target_layers = holder_of("num_target_layers").size("num_target_layers", target.layers);
  const Config& tapping = holder_of("target_layer_ids");
  config.taps = tapping.has("target_layer_ids") ? read_taps(tapping, "target_layer_ids", 0)
                                                : default_taps(target.layers, std::ssize(config.layers));
  if (dflash.has("causal")) set_causal(config.layers, dflash.get<bool>("causal"));
  if (file.has("is_causal")) set_causal(config.layers, file.get<bool>("is_causal"));

  const int64_t window = file.size("sliding_window", 1);
  require(dflash.size("swa_window_size", window) == window || !file.has("sliding_window"), file.origin(),
          " has two windows, and engines differ in which they take. Remove \"swa_window_size\" or make it equal.");
  return config;
}

DrafterConfig read_speculators(const Config& file) {
  const auto algorithm = file.get<std::string>("speculators_model_type");
  const auto variant = make_variant(algorithm, file);
  refuse_if(!variant, file, concat("the algorithm ", algorithm));
  refuse_other_variants(file, *variant);
  const Config model = file.section("transformer_layer_config");
  DrafterConfig config = read_backbone(model, variant);
  config.block_size = file.size("block_size", 8);
  config.mask_token = read_mask_token(file);
  config.taps = read_taps(file, "aux_hidden_state_layer_ids", 1);  // hidden state 0 is the embedding
  if (file.get("sliding_window_non_causal", algorithm == "dflash2")) set_causal(config.layers, false);
  // A converted z-lab drafter keeps this key, and vLLM obeys it.
  if (model.has("is_causal")) set_causal(config.layers, model.get<bool>("is_causal"));
  return config;
}

/// Copies of the target's embedding and head give way to the target's own, as in `dflash`, `speculators` and SGLang.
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

}  // namespace

DrafterConfig read_drafter_config(const Path& folder, const TargetConfig& target) {
  const Config file = Config::read(folder / "config.json");
  require(file.get("blockdraft_format_version", kFormatVersion) <= kFormatVersion, file.origin(),
          " was written by a newer blockdraft. Upgrade to read it.");
  DrafterConfig config = file.has("speculators_model_type") ? read_speculators(file) : read_zlab(file, target);
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    refuse_if(std::ranges::count(config.variant->architectures(), name) == 0, file, concat("the architecture ", name));
  }
  refuse_if(std::filesystem::exists(folder / "mask_embedding.pt"), file, "a mask embedding (mask_embedding.pt)");
  refuse_if(file.size("target_hidden_size", config.hidden) != config.hidden, file, "a target_hidden_size of its own");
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
    require(entry.mapped().is_floating_point() && entry.mapped().element_size() > 1, "In the drafter ", folder.string(),
            ", ", name, " is quantised (", entry.mapped().scalar_type(), "). Use its bf16 release.");
    require(at::isfinite(weight.copy_(entry.mapped())).all().item<bool>(), "In the drafter ", folder.string(), ", ",
            name, " holds NaN or infinity. Export an earlier checkpoint.");
  }
  drop_borrowed_tensors(stored, config, folder);
  if (!stored.empty()) refuse("The drafter ", folder.string(), " has the unknown tensor ", stored.begin()->first, ".");
}

Json served_settings(const DrafterConfig& config) {
  Json settings = {{"taps", config.taps},
                   {"rope_theta", config.rope_theta},
                   {"mask_token", config.mask_token},
                   {"block_size", config.block_size},
                   {"arch", config.variant->name()}};
  for (const ops::Visibility& layer : config.layers) {
    settings["windows"].push_back(layer.window);
    settings["causal"].push_back(layer.causal);
  }
  return settings;
}

Json zlab_config(const DrafterConfig& config, const TargetConfig& target) {
  std::vector<std::string> layer_types;
  int64_t window = 0;
  for (const ops::Visibility& layer : config.layers) {
    layer_types.emplace_back(layer.window > 0 ? kSliding : kFull);
    window = std::max(window, layer.window);
  }
  Json file = {
      {"architectures", {config.variant->architectures().front()}},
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
      {"is_neox_style", true},
      {"rope_is_neox_style", true},
      {"sample_from_anchor", false},
      {"layer_types", layer_types},
      {"use_sliding_window", window > 0},
      {"sliding_window", window > 0 ? Json(window) : Json()},
      {"max_window_layers", config.layers.size()},
      {"num_target_layers", config.target_layers},
      {"block_size", config.block_size},
      {"dflash_config",
       {{"block_size", config.block_size}, {"mask_token_id", config.mask_token}, {"target_layer_ids", config.taps}}},
  };
  if (const Json keys = config.variant->keys(); !keys.empty()) {  // engines look for DSpark's at the top level
    file["dflash_config"].update(keys);
    file.update(Json(file["dflash_config"]));
  }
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
  write_safetensors(folder / "model.safetensors", tensors,
                    {{"format", "pt"}, {"blockdraft_settings", served_settings(config).dump()}});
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
