// Mistral and Ministral: Llama's layers, of which all or some may slide. A "mistral3" is one of them beside a vision
// tower.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

void describe_mistral(const Config& keys, TargetConfig& target) {
  const int64_t window = keys.has("sliding_window") ? keys.size("sliding_window") : 0;
  describe_dense(keys, target,
                 {.heads = target.heads, .kv_heads = target.kv_heads, .head_size = target.head_size, .window = window});
}

/// Its queries grow with the position, beyond the length that it was first trained at.
void describe_ministral3(const Config& keys, TargetConfig& target) {
  describe_mistral(keys, target);
  const Config rope = rope_section(keys);
  RotaryConfig of_queries = target.rotaries.front();
  of_queries.growth = {rope.get<double>("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")};
  target.rotaries.push_back(of_queries);
  for (LayerSpec& layer : target.layer_specs) std::get<AttentionSpec>(layer.mixer).query_rotary = 1;
}

constexpr const char* kMinistral3Defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144, "pad_token_id": 11, "bos_token_id": 1, "eos_token_id": 2,
    "use_sliding_window": false})";

constexpr const char* kDefaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 4096, "use_sliding_window": false})";

constexpr auto kVision =
    std::to_array<std::string_view>({"vision_tower.", "multi_modal_projector.", "model.multi_modal_projector."});

constexpr Family with_vision(Family family) {
  family.multimodal = true;
  family.outer_type = "mistral3";
  family.weights = {.skipped = kVision, .wrapper = "language_model."};
  return family;
}

constexpr auto kFamilies = std::to_array<Family>({
    with_vision({.name = "mistral", .describe = describe_mistral, .defaults = kDefaults}),
    with_vision({.name = "ministral", .describe = describe_mistral, .defaults = kDefaults}),
    with_vision({.name = "ministral3", .describe = describe_ministral3, .defaults = kMinistral3Defaults}),
});

}  // namespace

std::span<const Family> mistral_families() { return kFamilies; }

}  // namespace blockdraft
