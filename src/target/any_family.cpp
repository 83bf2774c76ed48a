#include "target/any_family.h"

#include <bit>

#include "target/config.h"
#include "target/families/keys.h"
#include "target/named_tokens.h"

namespace blockdraft {
namespace {

constexpr int64_t kUsualHeadSize = 128;
constexpr int64_t kQueriesPerKey = 4;

/// The first of `keys` that the config has, or else the first of all, for a message to name.
std::string spelling(const Config& text, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return text.has(key); });
  return found != keys.end() ? *found : *keys.begin();
}

/// A drafter copies these. Latent attention and unusual head sizes have no counterpart in it, so it gets usual ones.
void read_heads(const Config& text, TargetInfo& target) {
  target.heads = size_up_to(kMaxHeads, text, spelling(text, {"num_attention_heads", "n_head"}));
  target.kv_heads = text.size("num_key_value_heads", target.heads);
  target.head_size = text.size("head_dim", std::max<int64_t>(target.hidden / target.heads, 1));
  const bool is_usual = !text.has("kv_lora_rank") && target.heads % target.kv_heads == 0 && target.head_size > 1 &&
                        std::has_single_bit(static_cast<uint64_t>(target.head_size));
  if (is_usual) return;
  target.head_size = kUsualHeadSize;
  target.kv_heads = std::clamp<int64_t>(target.hidden / kUsualHeadSize / kQueriesPerKey, 1, 8);
  target.heads = kQueriesPerKey * target.kv_heads;
}

int64_t read_mlp_width(const Config& text, int64_t hidden) {
  const auto is_number = [&](const char* key) { return text.get(key, Json()).is_number(); };  // some have one a layer
  if (is_number("moe_intermediate_size") && is_number("num_experts_per_tok")) {
    const int64_t shared = std::clamp<int64_t>(text.get<int64_t>("n_shared_experts", 0), 0, kMaxHeads);
    return text.size("moe_intermediate_size") * (text.size("num_experts_per_tok") + shared);
  }
  return is_number("intermediate_size") ? text.size("intermediate_size") : 4 * hidden;
}

/// Where each kind of layer has its own, that of the full layers.
double read_rope_theta(const Config& text) {
  for (const Config& keys : {rope_section(text).section("full_attention"), rope_section(text), text}) {
    if (keys.get("rope_theta", Json()).is_number()) return positive(keys, "rope_theta");
  }
  return 10'000;
}

bool has_recurrent_layers(const Config& text) {
  const auto is_recurrent = [](const Json& type) {
    return type == "linear_attention" || type == "mamba" || type == "conv";
  };
  const Json types = text.get("layer_types", Json::array());
  return text.has("hybrid_override_pattern") || std::any_of(types.begin(), types.end(), is_recurrent);
}

TargetInfo read_shared_keys(const Path& folder, const Config& model, bool needs_rope_scaling) {
  const Config text = language_model_config(model);
  const std::string eps = spelling(
      text, {"rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps", "layernorm_epsilon"});
  TargetInfo target{
      .family = model.get<std::string>("model_type"),
      .vocabulary = text.size("vocab_size"),
      .hidden = text.size(spelling(text, {"hidden_size", "n_embd", "d_model"})),
      .layers = text.size(spelling(text, {"num_hidden_layers", "n_layer", "num_layers"})),
      .max_positions = text.size(spelling(text, {"max_position_embeddings", "n_positions"}), 32768),
      .norm_eps = text.has(eps) ? positive(text, eps) : 1e-6,
      .rope_theta = read_rope_theta(text),
      .hybrid = has_recurrent_layers(text),
      .tied_embeddings = model.get("tie_word_embeddings", false) || text.get("tie_word_embeddings", false)};
  read_heads(text, target);
  target.mlp_width = read_mlp_width(text, target.hidden);
  if (needs_rope_scaling) {
    const Config full = rope_section(text).section("full_attention");
    const Config of_full_layers({{"rope_parameters", full.values()}}, text.origin());
    target.rope_scaling = RopeScaling::parse(full.values().empty() ? text : of_full_layers, target.max_positions);
  }
  collect_tokens(text, target);
  collect_tokens(model, target);
  const Path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation)) collect_tokens(Config::read(generation), target);
  return target;
}

}  // namespace

Config language_model_config(const Config& model) {
  const std::string key = spelling(model, {"text_config", "language_config", "llm_config"});
  return model.has(key) ? model.section(key) : model;
}

TargetInfo read_target_info(const Path& folder, bool needs_rope_scaling) {
  const Config model = Config::read(folder / "config.json");
  try {
    const TargetConfig implemented = TargetConfig::read(folder);
    return static_cast<const TargetInfo&>(implemented);
  } catch (const UserError&) {
    if (model.has("dflash_config") || model.has("speculators_model_type")) throw;
    return read_shared_keys(folder, model, needs_rope_scaling);
  }
}

}  // namespace blockdraft
