// Mistral and Ministral: Llama's layers, of which all or some may slide.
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

constexpr const char* kDefaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 4096, "use_sliding_window": false})";

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "mistral", .describe = describe_mistral, .defaults = kDefaults},
    {.name = "ministral", .describe = describe_mistral, .defaults = kDefaults},
});

}  // namespace

std::span<const Family> mistral_families() { return kFamilies; }

}  // namespace blockdraft
