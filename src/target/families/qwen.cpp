// Qwen2 and Qwen3, whose layers all attend.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

void describe_qwen2(const Config& keys, TargetConfig& target) {
  describe_dense(keys, target,
                 {.heads = target.heads, .kv_heads = target.kv_heads, .head_size = target.head_size, .qkv_bias = true});
}

void describe_qwen3(const Config& keys, TargetConfig& target) {
  AttentionSpec attention = read_attention(keys, target);
  attention.qk_norm = true;
  describe_dense(keys, target, attention);
}

/// Experts take the place of the MLP in the layers that "decoder_sparse_step" and "mlp_only_layers" leave.
void describe_qwen3_moe(const Config& keys, TargetConfig& target) {
  describe_qwen3(keys, target);
  if (keys.get<int64_t>(expert_count_key(keys)) == 0) return;
  MixtureSpec mixture = read_mixture(keys);
  mixture.renormalise = keys.get("norm_topk_prob", false);
  target.mlp_width = mixture.width_per_token();
  const auto dense_layers = keys.get<std::vector<int64_t>>("mlp_only_layers", {});
  const int64_t step = keys.size("decoder_sparse_step", 1);
  for (int64_t layer = step - 1; layer < target.layers; layer += step) {
    if (std::ranges::count(dense_layers, layer) == 0) target.layer_specs[layer].mlp = mixture;
  }
}

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "qwen2", .describe = describe_qwen2, .defaults = R"({"use_sliding_window": false,
                     "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.name = "qwen3", .describe = describe_qwen3, .defaults = R"({"use_sliding_window": false,
                     "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.name = "qwen3_moe", .describe = describe_qwen3_moe, .defaults = R"({"use_sliding_window": false,
                     "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                     "num_attention_heads": 32, "num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 768})"},
});

}  // namespace

std::span<const Family> qwen_families() { return kFamilies; }

}  // namespace blockdraft
