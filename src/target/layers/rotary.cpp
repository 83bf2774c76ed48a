#include "target/layers/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/lerp.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/tensor.h>

namespace blockdraft {
namespace {

using at::Tensor;

constexpr double kTurn = 2 * std::numbers::pi;

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = fallback ? config.get(key, *fallback) : config.get<double>(key);
  require(value > 0, config.origin(), ": \"", key, "\" must be above 0, not ", value, ".");
  return value;
}

/// transformers takes a zero in these keys to mean the default.
double nonzero_or(const Config& config, const std::string& key, double fallback) {
  return config.get(key, 0.0) == 0 ? fallback : positive(config, key);
}

// The next two give the share, from 0 to 1, by which each frequency moves to its stretched value.

Tensor llama3_stretch(const Config& rope, const Tensor& frequencies, double trained_length) {
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  const Tensor turns = frequencies * (trained_length / kTurn);
  return high > low ? ((high - turns) / (high - low)).clamp(0, 1) : (turns < low).to(at::kFloat);
}

Tensor yarn_stretch(const Config& rope, int64_t pairs, double theta, double trained_length) {
  const auto pair_that_turns = [&](double turns) {
    return static_cast<double>(pairs) * std::log(trained_length / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(nonzero_or(rope, "beta_fast", 32));
  double last = pair_that_turns(nonzero_or(rope, "beta_slow", 1));
  if (rope.get("truncate", !rope.values().contains("truncate"))) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, static_cast<double>(2 * pairs - 1));
  return ((at::arange(pairs, at::kFloat) - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
}

double yarn_scale(const Config& rope, double factor) {
  if (rope.has("attention_factor")) return positive(rope, "attention_factor");
  const auto growth = [&](double rate) { return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor); };
  const double rate = rope.get("mscale", 0.0);
  const double overall_rate = rope.get("mscale_all_dim", 0.0);
  return rate != 0 && overall_rate != 0 ? growth(rate) / growth(overall_rate) : growth(1);
}

}  // namespace

RotaryConfig RotaryConfig::parse(const Config& config, int64_t head_size, int64_t max_positions, bool partial) {
  const Config rope =
      config.section(config.section("rope_scaling").values().empty() ? "rope_parameters" : "rope_scaling");
  for (const auto& item : rope.values().items()) {
    require(!item.value().is_object(), rope.origin(), ": a rotary embedding for each kind of layer (\"", item.key(),
            "\") is not implemented.");
  }
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  require(type == "default" || type == "linear" || type == "llama3" || type == "yarn", rope.origin(),
          ": the RoPE type \"", type, "\" is not implemented, only default, linear, llama3 and yarn.");
  const auto setting = [&](const char* key, double fallback) {
    return positive(rope.has(key) ? rope : config, key, fallback);
  };

  const double fraction = partial || type != "default" ? setting("partial_rotary_factor", 1) : 1;
  require(partial ? fraction <= 1 : fraction == 1, config.origin(), ": a \"partial_rotary_factor\" of ", fraction,
          " is not implemented for this model type.");
  const auto rotated = static_cast<int64_t>(static_cast<double>(head_size) * fraction);
  require(rotated >= 2 && rotated % 2 == 0, config.origin(), ": \"head_dim\" and \"partial_rotary_factor\" leave ",
          rotated, " elements of a head to rotate, which do not make pairs.");

  // In fp32 and in transformers' order, since the last bit of a frequency shows at distant positions.
  RotaryConfig rotary{.theta = setting("rope_theta", 10'000)};
  Tensor frequencies = at::pow(rotary.theta, at::arange(0, rotated, 2, at::kFloat) / rotated).reciprocal();
  const char* length_key = "original_max_position_embeddings";
  const double length = positive(config.has(length_key) ? config : rope, length_key, max_positions);
  if (type == "linear") {
    frequencies /= positive(rope, "factor");
  } else if (type == "llama3") {
    frequencies =
        at::lerp(frequencies, frequencies / positive(rope, "factor"), llama3_stretch(rope, frequencies, length));
  } else if (type == "yarn") {
    const double factor = positive(rope, "factor", static_cast<double>(max_positions) / length);
    frequencies = at::lerp(frequencies, frequencies / factor, yarn_stretch(rope, rotated / 2, rotary.theta, length));
    rotary.scale = yarn_scale(rope, factor);
  }
  require(frequencies.isfinite().all().item<bool>(), rope.origin(), " gives rotary frequencies that are not finite.");
  rotary.frequencies.assign(frequencies.const_data_ptr<float>(), frequencies.const_data_ptr<float>() + rotated / 2);
  return rotary;
}

ops::Rotary RotaryConfig::on(at::Device device) const { return {at::tensor(frequencies).to(device), scale}; }

}  // namespace blockdraft
