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

// The next two give the share, from 0 to 1, by which each frequency moves to its stretched value.

Tensor llama3_stretch(const RopeScaling& scaling, const Tensor& frequencies) {
  const double low = scaling.low_freq_factor;
  const double high = scaling.high_freq_factor;
  const Tensor turns = frequencies * (static_cast<double>(scaling.original_length) / kTurn);
  return high > low ? ((high - turns) / (high - low)).clamp(0, 1) : (turns < low).to(at::kFloat);
}

Tensor yarn_stretch(const RopeScaling& scaling, int64_t pairs, double theta) {
  const auto pair_that_turns = [&](double turns) {
    const auto length = static_cast<double>(scaling.original_length);
    return static_cast<double>(pairs) * std::log(length / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(scaling.beta_fast);
  double last = pair_that_turns(scaling.beta_slow);
  if (scaling.truncate) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, static_cast<double>(2 * pairs - 1));
  return ((at::arange(pairs, at::kFloat) - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
}

}  // namespace

RotaryConfig RotaryConfig::of(double theta, const RopeScaling& scaling, int64_t rotated) {
  // In fp32 and in transformers' order, since the last bit of a frequency shows at distant positions.
  Tensor frequencies = at::pow(theta, at::arange(0, rotated, 2, at::kFloat) / rotated).reciprocal();
  const Tensor stretched = frequencies / scaling.factor;
  if (scaling.type == RopeScaling::kLinear) {
    frequencies = stretched;
  } else if (scaling.type == RopeScaling::kLlama3) {
    frequencies = at::lerp(frequencies, stretched, llama3_stretch(scaling, frequencies));
  } else if (scaling.type == RopeScaling::kYarn) {
    frequencies = at::lerp(frequencies, stretched, yarn_stretch(scaling, rotated / 2, theta));
  }
  const auto* first = frequencies.const_data_ptr<float>();
  return {.theta = theta, .frequencies = {first, first + frequencies.numel()}, .scaling = scaling};
}

RotaryConfig RotaryConfig::parse(const Config& config, int64_t head_size, int64_t max_positions, bool partial) {
  const Config rope = rope_section(config);
  for (const auto& item : rope.values().items()) {
    require(!item.value().is_object(), rope.origin(), ": a rotary embedding for each kind of layer (\"", item.key(),
            "\") is not implemented.");
  }
  const RopeScaling scaling = RopeScaling::parse(config, max_positions);
  const auto setting = [&](const char* key, double fallback) {
    const double value = rope.has(key) ? rope.get<double>(key) : config.get(key, fallback);
    require(value > 0, config.origin(), ": \"", key, "\" must be above 0, not ", value, ".");
    return value;
  };

  const double fraction = partial || scaling.type != RopeScaling::kNone ? setting("partial_rotary_factor", 1) : 1;
  require(partial ? fraction <= 1 : fraction == 1, config.origin(), ": a \"partial_rotary_factor\" of ", fraction,
          " is not implemented for this model type.");
  const auto rotated = static_cast<int64_t>(static_cast<double>(head_size) * fraction);
  require(rotated >= 2 && rotated % 2 == 0, config.origin(), ": \"head_dim\" and \"partial_rotary_factor\" leave ",
          rotated, " elements of a head to rotate, which do not make pairs.");

  RotaryConfig rotary = of(setting("rope_theta", 10'000), scaling, rotated);
  require(rotary.is_finite(), rope.origin(), " gives rotary frequencies that are not finite.");
  return rotary;
}

bool RotaryConfig::is_finite() const {
  return std::ranges::all_of(frequencies, [](float frequency) { return std::isfinite(frequency); });
}

RotaryConfig RotaryConfig::without_rotation() const {
  return {.frequencies = std::vector<float>(frequencies.size()), .score_scale = score_scale};
}

ops::Rotary RotaryConfig::on(at::Device device) const {
  return {at::tensor(frequencies).to(device), scaling.attention_factor * std::sqrt(score_scale), growth};
}

}  // namespace blockdraft
