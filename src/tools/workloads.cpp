#include "tools/workloads.h"

namespace blockdraft {
namespace {

struct Entry {
  std::string name;
  Json target;  // as in config.json
  Json settings = Json::object();
};

Json qwen3(int64_t layers, int64_t hidden, int64_t mlp_width, int64_t heads, bool tied) {
  return {{"model_type", "qwen3"},
          {"num_hidden_layers", layers},
          {"hidden_size", hidden},
          {"intermediate_size", mlp_width},
          {"num_attention_heads", heads},
          {"num_key_value_heads", 8},
          {"head_dim", 128},
          {"vocab_size", 151936},
          {"rope_theta", 1e6},
          {"max_position_embeddings", 40960},
          {"tie_word_embeddings", tied}};
}

Json qwen3_6_27b() {
  return {{"model_type", "qwen3_5_text"},
          {"num_hidden_layers", 64},
          {"full_attention_interval", 4},
          {"hidden_size", 5120},
          {"intermediate_size", 17408},
          {"num_attention_heads", 24},
          {"num_key_value_heads", 4},
          {"head_dim", 256},
          {"linear_num_key_heads", 16},
          {"linear_num_value_heads", 48},
          {"linear_key_head_dim", 128},
          {"linear_value_head_dim", 128},
          {"vocab_size", 248320},
          {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", 1e7}, {"partial_rotary_factor", 0.25}}},
          {"max_position_embeddings", 262144}};
}

Json gemma4_31b() {
  return {{"model_type", "gemma4_text"},      {"num_hidden_layers", 60},       {"hidden_size", 5376},
          {"intermediate_size", 21504},       {"num_attention_heads", 32},     {"num_key_value_heads", 16},
          {"num_global_key_value_heads", 4},  {"attention_k_eq_v", true},      {"sliding_window", 1024},
          {"hidden_size_per_layer_input", 0}, {"final_logit_softcapping", 30}, {"max_position_embeddings", 262144}};
}

/// The family's defaults are its sizes.
Json gpt_oss_120b() { return {{"model_type", "gpt_oss"}, {"quantization_config", {{"quant_method", "mxfp4"}}}}; }

std::vector<Entry> workloads() {
  return {{"qwen3.6-27b", qwen3_6_27b()},
          {"qwen3.6-27b-long", qwen3_6_27b(), {{"batch_tokens", 8192}, {"block_size", 32}}},
          {"qwen3-8b", qwen3(36, 4096, 12288, 32, /*tied=*/false)},
          {"qwen3-0.6b", qwen3(28, 1024, 3072, 16, /*tied=*/true)},
          {"gemma-4-31b", gemma4_31b()},
          {"gpt-oss-120b", gpt_oss_120b()}};
}

}  // namespace

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const Entry& workload : workloads()) names.push_back(workload.name);
  return names;
}

Workload find_workload(const std::string& name, const Json& settings) {
  for (Entry& workload : workloads()) {
    if (workload.name != name) continue;
    workload.settings.update({{"accumulate", 1}, {"loss", "ce"}, {"weighting", "decay"}, {"gamma", 7.0}});
    workload.settings.update(settings);
    return {TargetConfig::parse({workload.target, name}), TrainSettings::from_json(workload.settings)};
  }
  refuse("There is no workload \"", name, "\". Choose from ", join(workload_names()), ".");
}

}  // namespace blockdraft
