#include "target/families/family.h"

#include <array>
#include <vector>

namespace blockdraft {
namespace {

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "llama",
     .biases = Biases::kConfigured,
     .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2})"},
    {.name = "qwen2",
     .biases = Biases::kQkv,
     .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.name = "qwen3",
     .qk_norm = true,
     .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
                     "max_window_layers": 28})"},
    {.name = "qwen3_moe",
     .routing = Routing::kSomeLayers,
     .qk_norm = true,
     .defaults = R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                     "num_attention_heads": 32, "num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 768})"},
    {.name = "qwen3_5",
     .qk_norm = true,
     .norms_plus_one = true,
     .gated_attention = true,
     .partial_rotary = true,
     .hybrid = true,
     .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
                     "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                     "partial_rotary_factor": 0.25})"},
    {.name = "qwen3_5_moe",
     .routing = Routing::kWithShared,
     .qk_norm = true,
     .norms_plus_one = true,
     .gated_attention = true,
     .partial_rotary = true,
     .hybrid = true,
     .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
                     "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25, "num_experts": 256,
                     "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})"},
});

}  // namespace

const Family& family_of(const Config& config) {
  const auto type = config.get<std::string>("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (type == family.name || type == concat(family.name, "_text")) return family;
    known.push_back(family.name);
  }
  refuse(config.origin(), ": the model type \"", type, "\" is not implemented. Choose a target of type ", join(known),
         ".");
}

}  // namespace blockdraft
