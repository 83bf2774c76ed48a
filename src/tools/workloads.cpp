#include "tools/workloads.h"

#include <utility>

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

/// The family's defaults are its sizes.
Json qwen3_6_35b_a3b() { return {{"model_type", "qwen3_5_moe_text"}, {"max_position_embeddings", 262144}}; }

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
          {"qwen3.6-35b-a3b", qwen3_6_35b_a3b()},
          {"qwen3-8b", qwen3(36, 4096, 12288, 32, /*tied=*/false)},
          {"qwen3-0.6b", qwen3(28, 1024, 3072, 16, /*tied=*/true)},
          {"gemma-4-31b", gemma4_31b()},
          {"gpt-oss-120b", gpt_oss_120b()}};
}

TrainSettings timed_settings(Json of_workload, const Json& given) {
  of_workload.update({{"accumulate", 1}, {"loss", "ce"}, {"weighting", "decay"}, {"gamma", 7.0}});
  of_workload.update(given);
  return TrainSettings::from_json(of_workload);
}

Workload workload_of_model(const Path& folder, const Json& settings) {
  Workload workload{TargetConfig::read(folder), timed_settings(Json::object(), settings)};
  if (std::exchange(workload.target.stored_as, ops::WeightFormat::kDense) == ops::WeightFormat::kFp8Blocks) {
    workload.warnings.emplace_back(
        "The checkpoint has FP8 weights with block scales, which training would keep. The random weights are in "
        "--precision instead, so the time and memory will differ. --set target_precision=fp8 comes closest.");
  }
  return workload;
}

}  // namespace

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const Entry& workload : workloads()) names.push_back(workload.name);
  return names;
}

Workload find_workload(const std::string& name, const Json& settings) {
  for (const Entry& entry : workloads()) {
    if (entry.name == name)
      return {TargetConfig::parse({entry.target, name}), timed_settings(entry.settings, settings)};
  }
  require(std::filesystem::is_directory(name), "There is no workload \"", name, "\". Choose from ",
          join(workload_names()), ", or name a model.");
  return workload_of_model(name, settings);
}

}  // namespace blockdraft
