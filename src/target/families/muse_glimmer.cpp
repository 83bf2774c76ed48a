// Muse Glimmer: sliding layers with RoPE and full ones without, norms on both sides of each sublayer, and capped
// logits.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

constexpr int64_t kPeriod = 4;  // by default the last layer is full and has no RoPE, and so is every fourth before it
enum : uint8_t { kRotated, kUnrotated };

void describe_muse_glimmer(const Config& keys, TargetConfig& target) {
  expect_one_of(keys, "hidden_activation", {"silu", "swish"});
  expect_one_of(keys, "attention_bias", {false});
  RotaryConfig rotary = RotaryConfig::parse(keys, target.head_size, target.max_positions);
  rotary.score_scale = positive(keys, "qk_scale_factor");
  target.rotaries = {rotary, rotary.without_rotation()};
  target.final_norm = {.eps = target.norm_eps};
  target.normed_embedding = true;
  target.logits = {positive(keys, "output_multiplier"), positive(keys, "final_logit_softcapping")};
  target.mlp_width = keys.size("intermediate_size");

  const std::vector<bool> is_full = read_attending_layers(keys, target, 1, {"sliding_attention"});
  // As in transformers, a base only says whether the layer has RoPE.
  const auto bases = keys.get<std::vector<double>>("layer_rope_theta", {});
  require(!keys.has("layer_rope_theta") || std::ssize(bases) == target.layers, keys.origin(),
          ": \"layer_rope_theta\" must have an entry for each of the ", target.layers, " layers.");
  for (int64_t layer = 0; layer < target.layers; ++layer) {
    const bool ends_period = (target.layers - 1 - layer) % kPeriod == 0;
    AttentionSpec attention = read_attention(keys, target);
    attention.window = (keys.has("layer_types") ? is_full[layer] : ends_period) ? 0 : keys.size("sliding_window");
    attention.rotary = (bases.empty() ? ends_period : bases[layer] == 0) ? kUnrotated : kRotated;
    attention.qk_norm = true;
    attention.qk_gains = false;
    attention.gate = AttentionSpec::kGateProj;
    target.layer_specs.push_back({.norm = {.eps = target.norm_eps, .plus_one = true},
                                  .mixer = attention,
                                  .mlp = MlpSpec{target.mlp_width},
                                  .post_norm = NormSpec{.eps = positive(keys, "post_norm_eps"), .plus_one = true}});
  }
}

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "muse_glimmer",
     .describe = describe_muse_glimmer,
     .defaults = R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
                     "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5,
                     "max_position_embeddings": 131072, "bos_token_id": 200000, "eos_token_id": 200001,
                     "sliding_window": 2048, "use_sliding_window": false, "post_norm_eps": 1e-8, "qk_scale_factor": 3.87,
                     "output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20})",
     .multimodal = true},
});

}  // namespace

std::span<const Family> muse_glimmer_families() { return kFamilies; }

}  // namespace blockdraft
