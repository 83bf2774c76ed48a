#include "target/rope_scaling.h"

#include <array>

namespace blockdraft {
namespace {

constexpr std::array<std::string_view, 4> kTypeNames{"default", "linear", "llama3", "yarn"};
constexpr const char* kLengthKey = "original_max_position_embeddings";

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = fallback ? config.get(key, *fallback) : config.get<double>(key);
  require(value > 0, config.origin(), ": \"", key, "\" must be above 0, not ", value, ".");
  return value;
}

/// transformers takes a zero in these keys to mean the default.
double nonzero_or(const Config& config, const std::string& key, double fallback) {
  return config.get(key, 0.0) == 0 ? fallback : positive(config, key);
}

double yarn_growth(double factor, double rate = 1) { return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor); }

RopeScaling parse_yarn(const Config& rope, int64_t length, int64_t max_positions) {
  const double implied = static_cast<double>(max_positions) / static_cast<double>(length);
  RopeScaling yarn = RopeScaling::yarn(positive(rope, "factor", implied), length);
  const double rate = rope.get("mscale", 0.0);
  const double overall_rate = rope.get("mscale_all_dim", 0.0);
  if (rate != 0 && overall_rate != 0) {
    yarn.attention_factor = yarn_growth(yarn.factor, rate) / yarn_growth(yarn.factor, overall_rate);
  }
  yarn.attention_factor = positive(rope, "attention_factor", yarn.attention_factor);
  yarn.beta_fast = nonzero_or(rope, "beta_fast", yarn.beta_fast);
  yarn.beta_slow = nonzero_or(rope, "beta_slow", yarn.beta_slow);
  yarn.truncate = rope.get("truncate", !rope.values().contains("truncate"));
  return yarn;
}

}  // namespace

RopeScaling RopeScaling::yarn(double factor, int64_t original_length) {
  return {.type = kYarn, .factor = factor, .original_length = original_length, .attention_factor = yarn_growth(factor)};
}

RopeScaling RopeScaling::parse(const Config& model, int64_t max_positions) {
  const Config rope = rope_section(model);
  const auto name = rope.get("rope_type", rope.get<std::string>("type", "default"));
  const auto* known = std::ranges::find(kTypeNames, name);
  require(known != kTypeNames.end(), rope.origin(), ": the RoPE type \"", name,
          "\" is not implemented, only default, linear, llama3 and yarn.");
  const auto type = static_cast<Type>(known - kTypeNames.begin());
  if (type == kNone) return {};
  if (type == kLinear) return {.type = type, .factor = positive(rope, "factor")};
  const int64_t length = (model.has(kLengthKey) ? model : rope).size(kLengthKey, max_positions);
  if (type == kYarn) return parse_yarn(rope, length, max_positions);
  return {.type = type,
          .factor = positive(rope, "factor"),
          .original_length = length,
          .low_freq_factor = positive(rope, "low_freq_factor"),
          .high_freq_factor = positive(rope, "high_freq_factor")};
}

Json RopeScaling::to_json() const {
  Json keys = {{"rope_type", kTypeNames.at(type)}};
  if (type != kNone) keys["factor"] = factor;
  if (type == kLlama3) {
    keys.update(
        {{kLengthKey, original_length}, {"low_freq_factor", low_freq_factor}, {"high_freq_factor", high_freq_factor}});
  } else if (type == kYarn) {
    keys.update({{kLengthKey, original_length},
                 {"attention_factor", attention_factor},
                 {"beta_fast", beta_fast},
                 {"beta_slow", beta_slow},
                 {"truncate", truncate}});
  }
  return keys;
}

Config rope_section(const Config& model) {
  return model.section(model.section("rope_scaling").values().empty() ? "rope_parameters" : "rope_scaling");
}

}  // namespace blockdraft
