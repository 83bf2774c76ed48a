// Readers for the keys of config.json that several families share.
#pragma once

#include <initializer_list>

#include "target/config.h"

namespace blockdraft {

constexpr int64_t kMaxHeads = 4096;  // and elements in one, so that no product of sizes overflows

int64_t size_up_to(int64_t limit, const Config& keys, const std::string& key, std::optional<int64_t> fallback = {});

double positive(const Config& keys, const std::string& key);

/// Refuses a key whose value is none of those implemented.
void expect_one_of(const Config& keys, const std::string& key, std::initializer_list<Json> implemented);

/// Attention with the target's heads and its first RoPE, and biases if "attention_bias" says so.
AttentionSpec read_attention(const Config& keys, const TargetInfo& target);

/// Whether each layer attends, by "layer_types" or else every `interval` layers. `other_types` are the family's names
/// for its other kind of layer. Refuses any further type, and a "sliding_window", unless the config or the family's
/// defaults set "use_sliding_window" to false.
std::vector<bool> read_attending_layers(const Config& keys, const TargetInfo& target, int64_t interval = 1,
                                        std::initializer_list<std::string_view> other_types = {});

/// The number and width of the experts, and how many a token takes.
MixtureSpec read_mixture(const Config& keys, const std::string& chosen_key = "num_experts_per_tok",
                         const std::string& width_key = "moe_intermediate_size");
/// Configs spell it in two ways.
std::string expert_count_key(const Config& keys);

/// Describes a target that repeats one layer, with a SwiGLU MLP of "intermediate_size", and rotates whole heads.
/// If `attention` has a window, the layers that "layer_types" calls full go without it.
void describe_dense(const Config& keys, TargetConfig& target, const AttentionSpec& attention, bool mlp_bias = false);

}  // namespace blockdraft
