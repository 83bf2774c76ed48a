#include "target/weights.h"

#include <cmath>
#include <utility>

namespace blockdraft {
namespace {

// Random stand-ins keep activations near unit size, as in a trained model.
constexpr double kTableDeviation = 0.02;
constexpr double kVectorDeviation = 0.1;

/// The tensors under one name, such as "layers.3.mlp.".
class Scope {
 public:
  /// The modules whose outputs a merged projection lays side by side, each with its width.
  using Outputs = std::vector<std::pair<std::string, int64_t>>;

  Scope(WeightSource& source, const TargetConfig& config, std::string stem)
      : source_(source), config_(config), stem_(std::move(stem)) {}

  Scope operator/(const std::string& module) const { return {source_, config_, stem_ + module + "."}; }

  ops::Linear linear(const Outputs& outputs, int64_t inputs, bool biased = false,
                     Storage storage = Storage::kQuantisable) const {
    std::vector<TensorSpec> weights;
    std::vector<TensorSpec> biases;
    for (const auto& [module, width] : outputs) {
      weights.push_back({stem_ + module + ".weight", {width, inputs}, 0, 1 / std::sqrt(inputs)});
      biases.push_back({stem_ + module + ".bias", {width}, 0, kVectorDeviation});
    }
    ops::Linear layer = source_.read(weights, storage);
    if (biased) layer.bias = source_.read(biases, Storage::kCompute).weight;
    return layer;
  }

  /// For small projections that steer others, which are never quantised.
  ops::Linear wide_linear(const Outputs& outputs) const {
    return linear(outputs, config_.hidden, false, Storage::kCompute);
  }

  ops::Norm norm(const std::string& module, int64_t width) const {
    const TensorSpec gain{stem_ + module + ".weight", {width}, config_.norms_plus_one ? 0.0 : 1.0, kVectorDeviation};
    return {.weight = source_.tensor(gain), .eps = config_.norm_eps, .plus_one = config_.norms_plus_one};
  }

  Tensor fp32(const std::string& name, std::vector<int64_t> shape, double mean, double deviation) const {
    return source_.tensor({stem_ + name, std::move(shape), mean, deviation}, Storage::kFp32);
  }

 private:
  WeightSource& source_;
  const TargetConfig& config_;
  std::string stem_;
};

AttentionWeights read_attention(const Scope& scope, const TargetConfig& config) {
  const int64_t width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_heads * config.head_size;
  const int64_t q_width = config.gated_attention ? 2 * width : width;
  return {.qkv = scope.linear({{"q_proj", q_width}, {"k_proj", kv_width}, {"v_proj", kv_width}}, config.hidden,
                              config.qkv_bias),
          .q_norm = config.qk_norm ? scope.norm("q_norm", config.head_size) : ops::Norm{},
          .k_norm = config.qk_norm ? scope.norm("k_norm", config.head_size) : ops::Norm{},
          .out = scope.linear({{"o_proj", config.hidden}}, width, config.output_bias)};
}

DeltaNetWeights read_delta_net(const Scope& scope, const TargetConfig& config) {
  const ops::DeltaShape& shape = config.delta;
  const Tensor conv = scope.fp32("conv1d.weight", {shape.channels(), 1, shape.conv_taps}, 0, 0.5);
  return {.qkvz = scope.linear({{"in_proj_qkv", shape.channels()}, {"in_proj_z", shape.value_width()}}, config.hidden),
          .ab = scope.wide_linear({{"in_proj_a", shape.value_heads}, {"in_proj_b", shape.value_heads}}),
          .rule = {.shape = shape,
                   .conv = conv.squeeze(1).t().contiguous(),
                   .decay_rate = scope.fp32("A_log", {shape.value_heads}, 1, 1).exp(),
                   .dt_bias = scope.fp32("dt_bias", {shape.value_heads}, -4.5, 1.5),
                   .gain = scope.fp32("norm.weight", {shape.value_size}, 1, kVectorDeviation),  // never less one
                   .eps = config.norm_eps},
          .out = scope.linear({{"out_proj", config.hidden}}, shape.value_width())};
}

MlpWeights read_mlp(const Scope& scope, const TargetConfig& config, int64_t width) {
  return {.gate_up = scope.linear({{"gate_proj", width}, {"up_proj", width}}, config.hidden, config.mlp_bias),
          .down = scope.linear({{"down_proj", config.hidden}}, width, config.mlp_bias)};
}

MixtureWeights read_mixture(const Scope& scope, const TargetConfig& config) {
  const MixtureConfig& mixture = config.mixture;
  Scope::Outputs gate_up;
  Scope::Outputs down;
  for (int64_t expert = 0; expert < mixture.experts; ++expert) {
    gate_up.emplace_back(concat("experts.", expert, ".gate_proj"), mixture.expert_width);
    gate_up.emplace_back(concat("experts.", expert, ".up_proj"), mixture.expert_width);
    down.emplace_back(concat("experts.", expert, ".down_proj"), config.hidden);
  }
  MixtureWeights weights{.router = scope.wide_linear({{"gate", mixture.experts}}),
                         .experts = {.gate_up = scope.linear(gate_up, config.hidden),
                                     .down = scope.linear(down, mixture.expert_width),
                                     .chosen = mixture.chosen,
                                     .renormalise = mixture.renormalise}};
  if (mixture.shared_width > 0) {
    weights.shared = read_mlp(scope / "shared_expert", config, mixture.shared_width);
    weights.shared_gate = scope.wide_linear({{"shared_expert_gate", 1}});
  }
  return weights;
}

}  // namespace

Vocabulary read_vocabulary(WeightSource& source, const TargetConfig& config, bool tied) {
  const auto table = [&](const char* name) {
    return source.tensor({name, {config.vocabulary, config.hidden}, 0, kTableDeviation});
  };
  const Tensor embedding = table("embed_tokens.weight");
  return {.embedding = embedding, .head = {.weight = tied ? embedding : table("lm_head.weight")}};
}

LayerWeights read_layer(WeightSource& source, const TargetConfig& config, int64_t layer) {
  const Scope scope(source, config, concat("layers.", layer, "."));
  LayerWeights weights{.mixer_norm = scope.norm("input_layernorm", config.hidden),
                       .mlp_norm = scope.norm("post_attention_layernorm", config.hidden)};
  if (config.mixing[layer] == Mixing::kAttention) {
    weights.mixer = read_attention(scope / "self_attn", config);
  } else {
    weights.mixer = read_delta_net(scope / "linear_attn", config);
  }
  if (config.mixture.routed[layer]) {
    weights.mlp = read_mixture(scope / "mlp", config);
  } else {
    weights.mlp = read_mlp(scope / "mlp", config, config.dense_width);
  }
  return weights;
}

ops::Norm read_final_norm(WeightSource& source, const TargetConfig& config) {
  return Scope(source, config, "").norm("norm", config.hidden);
}

}  // namespace blockdraft
