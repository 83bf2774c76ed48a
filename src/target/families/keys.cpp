#include "target/families/keys.h"

namespace blockdraft {
namespace {

constexpr int64_t kMaxExperts = 1024;

}  // namespace

int64_t size_up_to(int64_t limit, const Config& keys, const std::string& key, std::optional<int64_t> fallback) {
  const int64_t size = keys.size(key, fallback);
  require(size <= limit, keys.origin(), ": \"", key, "\" is ", size, ", and at most ", limit, " is supported.");
  return size;
}

double positive(const Config& keys, const std::string& key) {
  const auto value = keys.get<double>(key);
  require(value > 0, keys.origin(), ": \"", key, "\" must be above 0.");
  return value;
}

void expect_one_of(const Config& keys, const std::string& key, std::initializer_list<Json> implemented) {
  if (!keys.has(key)) return;
  const Json& value = keys.values()[key];
  require(std::ranges::count(implemented, value) > 0, keys.origin(), ": \"", key, "\" is ", value.dump().substr(0, 80),
          ", and only ", join(implemented, " or "), " is implemented.");
}

AttentionSpec read_attention(const Config& keys, const TargetInfo& target) {
  const bool biased = keys.get("attention_bias", false);
  return {.heads = target.heads,
          .kv_heads = target.kv_heads,
          .head_size = target.head_size,
          .qkv_bias = biased,
          .output_bias = biased};
}

std::vector<bool> read_attending_layers(const Config& keys, const TargetInfo& target, int64_t interval,
                                        std::initializer_list<std::string_view> other_types) {
  const bool typed = keys.has("layer_types");
  const bool some_layer_slides =
      !keys.has("max_window_layers") || (!typed && keys.get<int64_t>("max_window_layers") < target.layers);
  require(!(keys.get("use_sliding_window", !keys.values().contains("use_sliding_window")) &&
            keys.has("sliding_window") && some_layer_slides),
          keys.origin(), ": sliding-window attention (\"use_sliding_window\") is not implemented for ", target.family,
          " targets.");
  std::vector<bool> attending;
  if (!typed) {
    for (int64_t count = 1; count <= target.layers; ++count) attending.push_back(count % interval == 0);
    return attending;
  }
  for (const std::string& type : keys.get<std::vector<std::string>>("layer_types")) {
    attending.push_back(type == "full_attention" || type == "attention");
    require(attending.back() || std::ranges::count(other_types, type) > 0, keys.origin(), ": the layer type \"", type,
            "\" is not implemented for ", target.family, " targets.");
  }
  require(std::ssize(attending) == target.layers, keys.origin(), ": \"layer_types\" lists ", attending.size(),
          " layers, but \"num_hidden_layers\" is ", target.layers, ".");
  return attending;
}

std::string expert_count_key(const Config& keys) {
  return keys.has("num_local_experts") ? "num_local_experts" : "num_experts";
}

MixtureSpec read_mixture(const Config& keys, const std::string& chosen_key, const std::string& width_key) {
  const int64_t experts = size_up_to(kMaxExperts, keys, expert_count_key(keys));
  return {.experts = experts, .chosen = size_up_to(experts, keys, chosen_key), .expert_width = keys.size(width_key)};
}

void describe_dense(const Config& keys, TargetConfig& target, const AttentionSpec& attention, bool mlp_bias) {
  expect_one_of(keys, "hidden_act", {"silu", "swish"});
  const std::vector<bool> is_full =
      attention.window > 0 ? read_attending_layers(keys, target, /*interval=*/INT64_MAX, {"sliding_attention"})
                           : read_attending_layers(keys, target);
  target.rotaries = {RotaryConfig::parse(keys, target.head_size, target.max_positions)};
  target.final_norm = {.eps = target.norm_eps};
  target.mlp_width = keys.size("intermediate_size");
  target.layer_specs.assign(target.layers, {target.final_norm, attention, MlpSpec{target.mlp_width, mlp_bias}});
  for (int64_t layer = 0; layer < target.layers; ++layer) {
    if (is_full[layer]) std::get<AttentionSpec>(target.layer_specs[layer].mixer).window = 0;
  }
}

}  // namespace blockdraft
