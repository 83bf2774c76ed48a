// gpt-oss: attention with sinks, in every other layer within a short window, and experts with biases.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

void describe_gpt_oss(const Config& keys, TargetConfig& target) {
  expect_one_of(keys, "swiglu_limit", {kernels::kGluLimit});
  target.rotaries = {RotaryConfig::parse(keys, target.head_size, target.max_positions)};
  target.final_norm = {.eps = target.norm_eps};
  MixtureSpec mixture = read_mixture(keys, "num_experts_per_tok", "intermediate_size");
  mixture.renormalise = mixture.biased = true;
  mixture.activation = ops::Glu::kClampedSwiGlu;
  mixture.router = "router";
  target.mlp_width = mixture.width_per_token();
  for (const bool is_full : read_attending_layers(keys, target, /*interval=*/2, {"sliding_attention"})) {
    AttentionSpec attention = read_attention(keys, target);
    attention.window = is_full ? 0 : keys.size("sliding_window");
    attention.sinks = true;
    target.layer_specs.push_back({target.final_norm, attention, mixture});
  }
}

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "gpt_oss",
     .describe = describe_gpt_oss,
     .defaults = R"({"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
                     "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
                     "num_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "use_sliding_window": false,
                     "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 150000,
                     "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                         "original_max_position_embeddings": 4096}})",
     .weights = {.interleaved_experts = true}},
});

}  // namespace

std::span<const Family> gpt_oss_families() { return kFamilies; }

}  // namespace blockdraft
