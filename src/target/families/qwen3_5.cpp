// Qwen3.5 and Qwen3.6: hybrids in which most layers have a Gated DeltaNet in place of attention.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

DeltaNetSpec read_delta_net(const Config& keys) {
  const ops::DeltaShape shape{.key_heads = size_up_to(kMaxHeads, keys, "linear_num_key_heads", 16),
                              .value_heads = size_up_to(kMaxHeads, keys, "linear_num_value_heads", 32),
                              .key_size = size_up_to(kMaxHeads, keys, "linear_key_head_dim", 128),
                              .value_size = size_up_to(kMaxHeads, keys, "linear_value_head_dim", 128),
                              .conv_taps = keys.size("linear_conv_kernel_dim", 4)};
  require(shape.value_heads % shape.key_heads == 0, keys.origin(),
          ": \"linear_num_value_heads\" must be a multiple of \"linear_num_key_heads\".");
  expect_one_of(keys, "output_gate_type", {"swish", "silu"});
  return {shape};
}

void describe_hybrid(const Config& keys, TargetConfig& target, const LayerSpec::Mlp& mlp) {
  expect_one_of(keys, "hidden_act", {"silu", "swish"});
  target.rotaries = {RotaryConfig::parse(keys, target.head_size, target.max_positions, /*partial=*/true)};
  target.final_norm = {.eps = target.norm_eps, .plus_one = true};
  AttentionSpec attention = read_attention(keys, target);
  attention.qk_norm = true;
  attention.gate = AttentionSpec::kGateInQProj;
  const int64_t interval = keys.has("layer_types") ? 1 : keys.size("full_attention_interval", 4);
  for (const bool attends : read_attending_layers(keys, target, interval, {"linear_attention", "mamba"})) {
    target.layer_specs.push_back(
        {target.final_norm, attends ? LayerSpec::Mixer(attention) : read_delta_net(keys), mlp});
  }
}

void describe_qwen3_5(const Config& keys, TargetConfig& target) {
  target.mlp_width = keys.size("intermediate_size");
  describe_hybrid(keys, target, MlpSpec{target.mlp_width});
}

void describe_qwen3_5_moe(const Config& keys, TargetConfig& target) {
  MixtureSpec mixture = read_mixture(keys);
  mixture.shared_width = keys.size("shared_expert_intermediate_size");
  mixture.renormalise = true;
  target.mlp_width = mixture.width_per_token();
  describe_hybrid(keys, target, mixture);
}

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "qwen3_5",
     .describe = describe_qwen3_5,
     .defaults = R"({"use_sliding_window": false,
                     "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
                     "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                     "partial_rotary_factor": 0.25})",
     .multimodal = true},
    {.name = "qwen3_5_moe",
     .describe = describe_qwen3_5_moe,
     .defaults = R"({"use_sliding_window": false,
                     "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
                     "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25, "num_experts": 256,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
     .multimodal = true},
});

}  // namespace

std::span<const Family> qwen3_5_families() { return kFamilies; }

}  // namespace blockdraft
