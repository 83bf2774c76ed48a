// Models and prompts for the tests of decoding.
#pragma once

#include "base/random.h"
#include "drafter/drafter.h"
#include "generate/request.h"
#include "support/backends.h"

namespace blockdraft::testing {

constexpr int64_t kVocabulary = 16;

/// Heads have sizes that the kernels take.
inline TargetConfig target_config(const std::string& family, int64_t head_size = 64) {
  Json keys{{"model_type", family},     {"vocab_size", kVocabulary}, {"hidden_size", 128},
            {"intermediate_size", 128}, {"num_hidden_layers", 2},    {"num_attention_heads", 4},
            {"num_key_value_heads", 2}, {"head_dim", head_size}};
  if (family.starts_with("qwen3_5")) {
    keys.update({{"full_attention_interval", 2},
                 {"linear_num_key_heads", 1},
                 {"linear_num_value_heads", 2},
                 {"linear_key_head_dim", 128},
                 {"linear_value_head_dim", 128}});
  }
  if (family == "mistral" || family == "gemma4_text" || family == "gpt_oss") keys["sliding_window"] = 70;
  if (family == "gemma4_text") {
    keys.update({{"attention_k_eq_v", true},
                 {"num_global_key_value_heads", 1},
                 {"hidden_size_per_layer_input", 0},
                 {"tie_word_embeddings", false}});
  }
  if (family == "gpt_oss") keys.update({{"num_experts", 4}, {"quantization_config", {{"quant_method", "mxfp4"}}}});
  if (family == "qwen3_5_moe_text") keys["shared_expert_intermediate_size"] = 64;
  if (family == "qwen3_moe" || family == "qwen3_5_moe_text")
    keys.update({{"num_experts", 4}, {"num_experts_per_tok", 4}, {"moe_intermediate_size", 64}});
  TargetConfig config = TargetConfig::parse({keys, family});
  for (RotaryConfig& rotary : config.rotaries) rotary.score_scale = 1;  // Gemma's suits trained gains, which are small
  return config;
}

inline DrafterConfig drafter_config() {
  return {.hidden = 128,
          .mlp_width = 128,
          .heads = 4,
          .kv_heads = 2,
          .head_size = 64,
          .block_size = 8,
          .vocabulary = kVocabulary,
          .target_layers = 2,
          .max_positions = 4096,
          .mask_token = 3,
          .norm_eps = 1e-6,
          .rope_theta = 1e4,
          .taps = {0, 1},
          .layers = {{.window = 12, .causal = true}, {}}};
}

inline std::vector<int32_t> random_tokens(int64_t count) {
  Random random(count, Purpose::kBenchmark);
  std::vector<int32_t> tokens(count);
  std::ranges::generate(tokens, [&] { return random.below(kVocabulary); });
  return tokens;
}

inline Tensor one_pass_logits(const Target& target, const std::vector<int32_t>& text) {
  const at::Device device = target.backend()->device();
  const Tensor hidden =
      target.forward(at::tensor(text).to(device), ops::packing_of({std::ssize(text)}, device), {.final_hidden = true})
          .final_hidden;
  return ops::linear(*target.backend(), hidden, target.vocabulary().head);
}

/// Rounding may flip a near tie between passes of different widths, so in bf16 each token need only be nearly the best.
constexpr double kNearTie = 0.1;

/// How far the reply's worst token falls short of the best in one pass over the text, in deviations of the logits.
inline double largest_shortfall(const Target& target, const Prompt& prompt, const Reply& reply) {
  std::vector<int32_t> text = prompt.tokens;
  text.insert(text.end(), reply.tokens.begin(), reply.tokens.end() - 1);
  const Tensor logits = one_pass_logits(target, text).slice(0, -std::ssize(reply.tokens)).cpu().to(at::kFloat);
  const Tensor chosen = logits.gather(1, at::tensor(reply.tokens).to(at::kLong).unsqueeze(1));
  return ((logits.amax(1, true) - chosen).max() / logits.std()).item<double>();
}

}  // namespace blockdraft::testing
