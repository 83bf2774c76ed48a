#include "target/config.h"

#include <initializer_list>

#include "target/families/family.h"

namespace blockdraft {
namespace {

constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxHeads = 4096;  // and elements in one, so that no product of sizes overflows

int64_t size_up_to(int64_t limit, const Config& config, const std::string& key, std::optional<int64_t> fallback = {}) {
  const int64_t size = config.size(key, fallback);
  require(size <= limit, config.origin(), ": \"", key, "\" is ", size, ", and at most ", limit, " is supported.");
  return size;
}

/// Refuses a key whose value is none of those implemented.
void expect(const Config& config, const std::string& key, std::initializer_list<Json> implemented) {
  if (!config.has(key)) return;
  const Json& value = config.values()[key];
  require(std::ranges::count(implemented, value) > 0, config.origin(), ": \"", key, "\" is ",
          value.dump().substr(0, 80), ", and only ", implemented.begin()->dump(), " is implemented.");
}

/// The language model's keys, with the family's defaults filled in.
Config text_config(const Config& config, const Family& family) {
  const Config text = family.hybrid && config.has("text_config") ? config.section("text_config") : config;
  Json values = Json::parse(family.defaults);
  values.update(text.values());
  return {std::move(values), text.origin()};
}

bool is_fp8(const Config& config) {
  if (!config.has("quantization_config")) return false;
  const Config quantisation = config.section("quantization_config");
  const auto method = quantisation.get<std::string>("quant_method", "bitsandbytes");
  require(method == "fp8", config.origin(), ": the quantisation \"", method,
          "\" is not implemented. Use the model's bf16 release or its official FP8 one.");
  expect(quantisation, "fmt", {"e4m3"});
  expect(quantisation, "activation_scheme", {"dynamic"});
  expect(quantisation, "weight_block_size", {Json::array({128, 128})});
  return true;
}

std::vector<Mixing> parse_mixing(const Config& text, const Family& family, int64_t layers) {
  std::vector<Mixing> mixing;
  const bool typed = text.has("layer_types");
  const bool some_layer_slides =
      !text.has("max_window_layers") || (!typed && text.get<int64_t>("max_window_layers") < layers);
  require(!(text.get("use_sliding_window", false) && text.has("sliding_window") && some_layer_slides), text.origin(),
          ": sliding-window attention (\"use_sliding_window\") is not implemented for targets.");
  if (!typed) {
    const int64_t interval = family.hybrid ? text.size("full_attention_interval", 4) : 1;
    for (int64_t i = 1; i <= layers; ++i) mixing.push_back(i % interval == 0 ? Mixing::kAttention : Mixing::kDelta);
    return mixing;
  }
  for (const std::string& type : text.get<std::vector<std::string>>("layer_types")) {
    const bool attends = type == "full_attention" || type == "attention";
    require(attends || (family.hybrid && (type == "linear_attention" || type == "mamba")), text.origin(),
            ": the layer type \"", type, "\" is not implemented for ", family.name, " targets.");
    mixing.push_back(attends ? Mixing::kAttention : Mixing::kDelta);
  }
  require(std::ssize(mixing) == layers, text.origin(), ": \"layer_types\" lists ", mixing.size(),
          " layers, but \"num_hidden_layers\" is ", layers, ".");
  return mixing;
}

ops::DeltaShape parse_delta(const Config& text) {
  const ops::DeltaShape shape{.key_heads = size_up_to(kMaxHeads, text, "linear_num_key_heads", 16),
                              .value_heads = size_up_to(kMaxHeads, text, "linear_num_value_heads", 32),
                              .key_size = size_up_to(kMaxHeads, text, "linear_key_head_dim", 128),
                              .value_size = size_up_to(kMaxHeads, text, "linear_value_head_dim", 128),
                              .conv_taps = text.size("linear_conv_kernel_dim", 4)};
  require(shape.value_heads % shape.key_heads == 0, text.origin(),
          ": \"linear_num_value_heads\" must be a multiple of \"linear_num_key_heads\".");
  expect(text, "output_gate_type", {"swish", "silu"});
  return shape;
}

MixtureConfig parse_mixture(const Config& text, Routing routing, int64_t layers) {
  const std::string count_key = text.has("num_local_experts") ? "num_local_experts" : "num_experts";
  const bool shared = routing == Routing::kWithShared;
  if (routing == Routing::kNone || (!shared && text.get<int64_t>(count_key) == 0)) {
    return {.routed = std::vector<bool>(layers, false)};
  }
  MixtureConfig mixture{.routed = std::vector<bool>(layers, true),
                        .experts = size_up_to(kMaxExperts, text, count_key),
                        .expert_width = text.size("moe_intermediate_size"),
                        .shared_width = shared ? text.size("shared_expert_intermediate_size") : 0,
                        .renormalise = shared || text.get("norm_topk_prob", false)};
  mixture.chosen = size_up_to(mixture.experts, text, "num_experts_per_tok");
  if (shared) return mixture;
  const auto dense_layers = text.get<std::vector<int64_t>>("mlp_only_layers", {});
  for (int64_t i = 0; i < layers; ++i) {
    mixture.routed[i] = (i + 1) % text.size("decoder_sparse_step", 1) == 0 && std::ranges::count(dense_layers, i) == 0;
  }
  return mixture;
}

/// Takes the ids under every key like "pad_token_id". Those outside the vocabulary, such as -1, stand for none.
void collect_tokens(const Config& source, TargetConfig& config) {
  const auto add = [](std::vector<int32_t>& ids, int32_t id) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  for (const auto& item : source.values().items()) {
    if (!item.key().ends_with("_token_id")) continue;
    for (const Json& id : item.value()) {  // a lone number iterates as itself
      require(id.is_number_integer(), source.origin(), ": \"", item.key(), "\" must hold token ids.");
      if (id < 0 || id >= config.vocabulary) continue;
      add(config.named_tokens, id);
      if (item.key() == "eos_token_id") add(config.stop_tokens, id);
    }
  }
}

}  // namespace

TargetConfig TargetConfig::parse(const Config& config) {
  require(!config.has("dflash_config") && !config.has("speculators_model_type"), config.origin(),
          " is that of a drafter. --target names the model that it drafts for.");
  const Family& family = family_of(config);
  const Config text = text_config(config, family);
  expect(text, "hidden_act", {"silu", "swish"});
  expect(text, "is_causal", {true});
  expect(text, "per_layer_config", {Json::object()});

  TargetConfig target{
      .family = std::string(family.name),
      .vocabulary = text.size("vocab_size"),
      .hidden = text.size("hidden_size"),
      .layers = size_up_to(kMaxLayers, text, "num_hidden_layers"),
      .heads = size_up_to(kMaxHeads, text, "num_attention_heads"),
      .max_positions = text.size("max_position_embeddings", 32768),
      .norm_eps = text.get("rms_norm_eps", 1e-6),
      .tied_embeddings = config.get("tie_word_embeddings", false) || text.get("tie_word_embeddings", false),
      .qk_norm = family.qk_norm,
      .norms_plus_one = family.norms_plus_one,
      .gated_attention = family.gated_attention,
      .stored_in_fp8 = is_fp8(config.has("quantization_config") ? config : text)};
  require(target.norm_eps >= 0, text.origin(), ": \"rms_norm_eps\" cannot be negative.");
  target.kv_heads = text.size("num_key_value_heads", target.heads);
  require(target.heads % target.kv_heads == 0, text.origin(), ": \"num_attention_heads\" (", target.heads,
          ") must be a multiple of \"num_key_value_heads\" (", target.kv_heads, ").");
  target.head_size = size_up_to(kMaxHeads, text, "head_dim", target.hidden / target.heads);
  target.rotary = RotaryConfig::parse(text, target.head_size, target.max_positions, family.partial_rotary);

  target.output_bias = family.biases != Biases::kQkv && text.get("attention_bias", false);
  target.qkv_bias = family.biases == Biases::kQkv || target.output_bias;
  target.mlp_bias = family.biases == Biases::kConfigured && text.get("mlp_bias", false);

  target.mixing = parse_mixing(text, family, target.layers);
  if (target.layers_of(Mixing::kDelta) > 0) target.delta = parse_delta(text);
  const MixtureConfig& mixture = target.mixture = parse_mixture(text, family.routing, target.layers);
  if (family.routing != Routing::kWithShared) target.dense_width = text.size("intermediate_size");
  target.mlp_width =
      mixture.experts > 0 ? mixture.chosen * mixture.expert_width + mixture.shared_width : target.dense_width;

  collect_tokens(text, target);
  collect_tokens(config, target);
  return target;
}

TargetConfig TargetConfig::read(const Path& folder) {
  TargetConfig config = parse(Config::read(folder / "config.json"));
  const Path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation)) collect_tokens(Config::read(generation), config);
  return config;
}

}  // namespace blockdraft
