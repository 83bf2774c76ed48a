// Gemma 4: sliding layers between full ones with larger heads, norms on both sides of each sublayer, and in some models
// experts beside the MLP.
#include <array>
#include <charconv>
#include <cmath>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

constexpr int64_t kPeriod = 6;  // by default every sixth layer is full
enum : uint8_t { kFull, kSliding };

/// What "per_layer_config" sets for one layer. Its keys are numbers, which may begin with zeros.
Config overrides_of(const Config& keys, int64_t layer) {
  const Config all = keys.section("per_layer_config");
  for (const auto& item : all.values().items()) {
    int64_t number = -1;
    std::from_chars(item.key().data(), item.key().data() + item.key().size(), number);
    if (number != layer) continue;
    for (const auto& setting : item.value().items()) {
      require(setting.key() == "head_dim" || setting.key() == "num_key_value_heads", all.origin(), ": a layer's own \"",
              setting.key(), "\" is not implemented.");
    }
    return all.section(item.key());
  }
  return {Json::object(), all.origin()};
}

AttentionSpec attention_of(const Config& keys, const TargetInfo& target, int64_t layer, bool is_full) {
  AttentionSpec attention = read_attention(keys, target);
  attention.qk_norm = attention.v_norm = true;
  attention.v_proj = !(is_full && keys.get("attention_k_eq_v", false));
  attention.rotary = is_full ? kFull : kSliding;
  attention.window = is_full ? 0 : keys.size("sliding_window");
  if (keys.has("per_layer_config")) {
    const Config own = overrides_of(keys, layer);
    attention.head_size = size_up_to(kMaxHeads, own, "head_dim", target.head_size);
    attention.kv_heads = own.size("num_key_value_heads", target.kv_heads);
  } else if (is_full) {
    attention.head_size = size_up_to(kMaxHeads, keys, "global_head_dim", 512);
    if (!attention.v_proj) attention.kv_heads = keys.size("num_global_key_value_heads", target.kv_heads);
  }
  require(target.heads % attention.kv_heads == 0, keys.origin(), ": the ", attention.kv_heads, " KV heads of layer ",
          layer, " do not divide \"num_attention_heads\".");
  return attention;
}

/// "proportional" pairs elements as if the whole head turned, and then turns only the first share of the pairs.
RotaryConfig rotary_of(const Config& keys, const std::string& layer_type, int64_t head_size, int64_t max_positions) {
  const Config section = keys.section("rope_parameters").section(layer_type);
  Json rope = section.values();
  rope["rope_theta"] = positive(section, "rope_theta");
  double share = 1;
  if (section.get<std::string>("rope_type", "") == "proportional") {
    share = section.get("partial_rotary_factor", 1.0);
    require(0 <= share && share <= 1, section.origin(), ": \"partial_rotary_factor\" must be from 0 to 1.");
    rope.erase("partial_rotary_factor");
    rope["rope_type"] = section.has("factor") ? "linear" : "default";
  }
  RotaryConfig rotary = RotaryConfig::parse({{{"rope_parameters", rope}}, section.origin()}, head_size, max_positions);
  const auto turning = static_cast<int64_t>(share * static_cast<double>(head_size) / 2);
  std::fill(rotary.frequencies.begin() + turning, rotary.frequencies.end(), 0);
  rotary.score_scale = std::sqrt(head_size);  // scores are not divided by that
  return rotary;
}

LayerSpec::Mlp mlp_of(const Config& keys, TargetInfo& target) {
  const MlpSpec mlp{.width = keys.size("intermediate_size"), .activation = ops::Glu::kGeGlu};
  target.mlp_width = mlp.width;
  if (!keys.get("enable_moe_block", false)) return mlp;
  MixtureSpec mixture = read_mixture(keys, "top_k_experts");
  mixture.renormalise = true;
  mixture.activation = mlp.activation;
  mixture.router = "router.proj";
  target.mlp_width += mixture.width_per_token();
  return MlpWithExpertsSpec{mlp, mixture};
}

void describe_gemma4(const Config& keys, TargetConfig& target) {
  expect_one_of(keys, "hidden_activation", {"gelu_pytorch_tanh"});
  expect_one_of(keys, "use_bidirectional_attention", {"vision"});
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) expect_one_of(keys, key, {0});
  target.final_norm = {.eps = target.norm_eps};
  target.embedding_scale = std::sqrt(target.hidden);
  if (keys.has("final_logit_softcapping")) target.logits.soft_cap = positive(keys, "final_logit_softcapping");

  std::vector<bool> is_full = read_attending_layers(keys, target, kPeriod, {"sliding_attention"});
  is_full.back() = true;  // as in transformers, whatever the config says
  const LayerSpec::Mlp mlp = mlp_of(keys, target);
  for (int64_t layer = 0; layer < target.layers; ++layer) {
    target.layer_specs.push_back({.norm = target.final_norm,
                                  .mixer = attention_of(keys, target, layer, is_full[layer]),
                                  .mlp = mlp,
                                  .post_norm = target.final_norm,
                                  .scaled = true});
  }
  const std::array groups{target.kv_group(/*sliding=*/false), target.kv_group(/*sliding=*/true)};
  for (const LayerSpec& spec : target.layer_specs) {
    const auto& attention = std::get<AttentionSpec>(spec.mixer);
    const KvGroup& group = groups.at(attention.rotary);
    require(attention.head_size == group.head_size && attention.kv_heads == group.kv_heads, keys.origin(),
            ": \"per_layer_config\" gives layers of one type different heads, which is not implemented.");
  }
  target.rotaries = {rotary_of(keys, "full_attention", groups[kFull].head_size, target.max_positions)};
  if (groups[kSliding].layers == 0) return;
  target.rotaries.push_back(rotary_of(keys, "sliding_attention", groups[kSliding].head_size, target.max_positions));
}

constexpr auto kOtherInputs =
    std::to_array<std::string_view>({"model.audio_tower.", "model.embed_audio.", "model.embed_vision."});

constexpr WeightMap kWeights{.skipped = kOtherInputs, .around_experts = "moe."};

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "gemma4",
     .describe = describe_gemma4,
     .defaults = R"({"sliding_window": 512, "max_position_embeddings": 131072, "hidden_size_per_layer_input": 256,
                     "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                     "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "use_sliding_window": false,
                     "tie_word_embeddings": true, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
                     "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {
                         "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
     .multimodal = true,
     .reads_per_layer_config = true,
     .weights = kWeights},
    {.name = "gemma4_unified",
     .describe = describe_gemma4,
     .defaults = R"({"sliding_window": 1024, "max_position_embeddings": 262144,
                     "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                     "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "use_sliding_window": false,
                     "tie_word_embeddings": true, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
                     "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {
                         "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
     .multimodal = true,
     .reads_per_layer_config = true,
     .weights = kWeights},
});

}  // namespace

std::span<const Family> gemma4_families() { return kFamilies; }

}  // namespace blockdraft
