#include "drafter/io/backbone.h"

#include <algorithm>

#include "drafter/variants/variant.h"

namespace blockdraft::io {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kLogitScaleKey = "output_multiplier";
constexpr const char* kSoftCapKey = "final_logit_softcapping";
constexpr const char* kTrainedLengthKey = "blockdraft_trained_length";

/// Keys by which engines select another computation, each with the value that selects ours. Absence selects it too.
constexpr const char* kPlainDFlash = R"({
  "sample_from_anchor": false, "shift_label": false, "markov_rank": 0, "projector_type": null, "selector_rank": 0,
  "conv_kernel_size": 0, "use_hc": false, "use_aux_hidden_state": true, "use_swa": false, "attention_mode": "gqa",
  "attention_modes": null, "attention_bias": false, "attention_sink_bias": false, "add_swa_attention_sink_bias": false,
  "attention_value_scale": 1, "hidden_act": "silu", "use_gemma_norm": false, "is_neox_style": true,
  "rope_is_neox_style": true, "partial_rotary_factor": 1, "rope_dim": null, "no_rope_layers": [],
  "extrapolation_factor": 1, "logit_scale": 1, "has_own_lm_head": false
})";

double read_rope_theta(const Config& model) {
  const Config rope = rope_section(model);
  refuse_other_computations(rope, *plain_dflash());
  refuse_if(model.get<std::string>("rope_type", "default") != "default", model, "a rope_type outside rope_parameters");
  refuse_if(rope.has(kSliding) || rope.has(kFull), model, "a RoPE for each layer type");
  const double theta = rope.get("rope_theta", model.get("rope_theta", 1e4));
  require(theta > 0, model.origin(), ": \"rope_theta\" must be positive.");
  return theta;
}

/// SGLang ignores "attention_factor". It multiplies YaRN's usual one by "attn_factor", which the others ignore.
Json scaling_keys(const RopeScaling& scaling) {
  Json keys = scaling.to_json();
  const double usual = RopeScaling::yarn(scaling.factor, scaling.original_length).attention_factor;
  if (scaling.type == RopeScaling::kYarn && scaling.attention_factor != usual) {
    keys["attn_factor"] = scaling.attention_factor / usual;
  }
  return keys;
}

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

/// Stricter than Config::get, which takes 7.0: Python reads that as a float, and cannot index with it.
int32_t to_index(const Json& value, const Config& config, const std::string& key) {
  require(value.is_number_integer() && value == value.get<int32_t>(), config.origin(), ": \"", key, "\" cannot hold ",
          value.dump(-1, ' ', true).substr(0, 80), ".");
  return value.get<int32_t>();
}

}  // namespace

// The layers are always Qwen3's. The model type only decides the defaults of absent keys.
DrafterConfig read_backbone(const Config& model, const std::shared_ptr<const Variant>& variant) {
  refuse_other_computations(model, *variant);
  const auto type = model.get<std::string>("model_type", "qwen3");
  const bool qwen = type == "qwen3";
  refuse_if(!qwen && type != "llama", model, concat("the model type ", type));
  const int64_t hidden = model.size("hidden_size");
  const int64_t heads = model.size("num_attention_heads");
  const int64_t max_positions = model.size("max_position_embeddings", 32768);
  const double norm_eps = model.get("rms_norm_eps", 1e-6);
  require(norm_eps >= 0, model.origin(), ": \"rms_norm_eps\" cannot be negative.");
  return {.hidden = hidden,
          .mlp_width = model.size("intermediate_size"),
          .heads = heads,
          .kv_heads = model.size("num_key_value_heads", heads),
          .head_size = model.size("head_dim", qwen ? 128 : std::max<int64_t>(hidden / heads, 1)),
          .vocabulary = model.size("vocab_size"),
          .max_positions = max_positions,
          .norm_eps = norm_eps,
          .rope_theta = read_rope_theta(model),
          .layers = read_layers(model, qwen),
          .variant = variant,
          .rope_scaling = RopeScaling::parse(model, max_positions),
          .trained_length = model.size(kTrainedLengthKey, 0)};
}

Json backbone_config(const DrafterConfig& config, const TargetInfo& target) {
  std::vector<std::string> layer_types;
  int64_t window = 0;
  for (const ops::Visibility& layer : config.layers) {
    layer_types.emplace_back(layer.window > 0 ? kSliding : kFull);
    window = std::max(window, layer.window);
  }
  Json model = {
      {"model_type", "qwen3"},
      {"dtype", kStoredDtype},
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
      {"rope_parameters", scaling_keys(config.rope_scaling)},
      {"is_neox_style", true},
      {"rope_is_neox_style", true},
      {"layer_types", layer_types},
      {"use_sliding_window", window > 0},
      {"sliding_window", window > 0 ? Json(window) : Json()},
      {"max_window_layers", config.layers.size()},
  };
  if (config.rope_scaling.type != RopeScaling::kNone) model["rope_scaling"] = model["rope_parameters"];
  model["rope_parameters"]["rope_theta"] = config.rope_theta;
  if (config.trained_length > 0) model[kTrainedLengthKey] = config.trained_length;
  // Causal sliding layers beside bidirectional full ones are expressed by leaving the key out.
  const bool causal = config.layers.front().causal;
  if (std::ranges::all_of(config.layers, [&](const ops::Visibility& layer) { return layer.causal == causal; })) {
    model["is_causal"] = causal;
  }
  return model;
}

Scales read_scales(const Config& config) {
  const Scales scales{.embedding = config.get(kEmbeddingScaleKey, 1.0),
                      .logits = config.get(kLogitScaleKey, 1.0),
                      .soft_cap = std::max(config.get(kSoftCapKey, 0.0), 0.0)};
  require(scales.embedding > 0 && scales.logits > 0, config.origin(), ": \"", kEmbeddingScaleKey, "\" and \"",
          kLogitScaleKey, "\" must be positive.");
  return scales;
}

Json scale_keys(const Scales& scales) {
  Json keys = Json::object();
  if (scales.embedding != 1) keys[kEmbeddingScaleKey] = scales.embedding;
  if (scales.logits != 1) keys[kLogitScaleKey] = scales.logits;
  if (scales.soft_cap > 0) keys[kSoftCapKey] = scales.soft_cap;
  return keys;
}

void refuse_scales(const Config& config, const std::string& where) {
  const Json keys = scale_keys(read_scales(config));
  for (const auto& item : keys.items()) refuse_if(true, config, concat('"', item.key(), "\" ", where));
}

int32_t read_mask_token(const Config& config) {
  return to_index(config.get<Json>("mask_token_id"), config, "mask_token_id");
}

std::vector<int64_t> read_taps(const Config& config, const std::string& key, int64_t first_layer) {
  std::vector<int64_t> taps;
  for (const Json& id : config.get<std::vector<Json>>(key)) taps.push_back(to_index(id, config, key) - first_layer);
  return taps;
}

void set_causal(DrafterConfig& config, bool causal) {
  for (ops::Visibility& layer : config.layers) layer.causal = causal;
}

void refuse_if(bool found, const Config& config, const std::string& feature) {
  require(!found, config.origin(), " uses ", feature, ", which blockdraft does not implement.");
}

void refuse_other_computations(const Config& config, const Variant& variant) {
  Json expected = Json::parse(kPlainDFlash);
  expected.update(variant.keys());
  for (const auto& [key, ours] : expected.items()) {
    if (!config.has(key)) continue;
    const Json& value = config.values()[key];
    refuse_if(value != ours, config, concat('"', key, "\": ", value.dump(-1, ' ', true).substr(0, 80)));
  }
}

}  // namespace blockdraft::io
