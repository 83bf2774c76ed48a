// Llama, and the models that are saved as it, such as SmolLM2.
#include <array>

#include "target/families/family.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

void describe_llama(const Config& keys, TargetConfig& target) {
  describe_dense(keys, target, read_attention(keys, target), keys.get("mlp_bias", false));
}

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "llama",
     .describe = describe_llama,
     .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                     "num_attention_heads": 32, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2,
                     "use_sliding_window": false})"},
});

}  // namespace

std::span<const Family> llama_families() { return kFamilies; }

}  // namespace blockdraft
