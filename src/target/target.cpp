#include "target/target.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/add.h>

#include "ops/rowwise/sigmoid_gate.h"
#include "ops/rowwise/swiglu.h"
#include "target/formats/stored_weights.h"

namespace blockdraft {
namespace {

/// What each kind of sublayer adds to the residual stream, given its normed input x [tokens, H].
struct Sublayer {
  const ops::Backend& backend;
  const TargetConfig& config;
  TokenMixer& mixer;
  const Tensor& rotation;
  int64_t layer;
  const ops::Activation& x;

  Tensor operator()(const AttentionWeights& weights) const {
    const int64_t size = config.head_size;
    const int64_t q_size = config.gated_attention ? 2 * size : size;
    const auto qkv = ops::linear(backend, x, weights.qkv)
                         .split_with_sizes({config.heads * q_size, config.kv_heads * size, config.kv_heads * size}, 1);
    const auto query_and_gate = qkv[0].unflatten(1, {-1, q_size}).split(size, 2);
    const Tensor q = ops::norm_rope(backend, query_and_gate[0], weights.q_norm, rotation);
    const Tensor k = ops::norm_rope(backend, qkv[1].unflatten(1, {-1, size}), weights.k_norm, rotation);
    Tensor heads = mixer.attend(layer, q, k, qkv[2].unflatten(1, {-1, size}));
    if (config.gated_attention) heads = ops::sigmoid_gate(backend, heads, query_and_gate[1]);
    return ops::linear(backend, heads.flatten(1), weights.out);
  }

  Tensor operator()(const DeltaNetWeights& weights) const {
    const auto qkvz = ops::linear(backend, x, weights.qkvz)
                          .split_with_sizes({config.delta.channels(), config.delta.value_width()}, 1);
    const auto ab = ops::linear(backend, x, weights.ab).chunk(2, 1);
    const ops::DeltaInputs inputs{.qkv = qkvz[0], .z = qkvz[1], .a = ab[0], .b = ab[1]};
    return ops::linear(backend, mixer.recur(layer, inputs, weights.rule), weights.out);
  }

  Tensor operator()(const MlpWeights& weights) const {
    const Tensor gate_up = ops::linear(backend, x, weights.gate_up);
    return ops::linear(backend, ops::swiglu(backend, gate_up, weights.down.input_scaling(gate_up.size(0))),
                       weights.down);
  }

  Tensor operator()(const MixtureWeights& weights) const {
    ops::SharedExpert shared;
    if (weights.shared)
      shared = {.out = (*this)(*weights.shared), .gate = ops::linear(backend, x, weights.shared_gate)};
    return ops::mix_experts(backend, x.wide, ops::linear(backend, x, weights.router), weights.experts, shared);
  }
};

/// How each kind of sublayer wants x quantised, so that the norm before it can do that.
struct InputScaling {
  int64_t rows;

  ops::Scaling operator()(const AttentionWeights& weights) const { return weights.qkv.input_scaling(rows); }
  ops::Scaling operator()(const DeltaNetWeights& weights) const { return weights.qkvz.input_scaling(rows); }
  ops::Scaling operator()(const MlpWeights& weights) const { return weights.gate_up.input_scaling(rows); }
  ops::Scaling operator()(const MixtureWeights& weights) const {
    return weights.shared ? (*this)(*weights.shared) : ops::Scaling::kNone;
  }
};

}  // namespace

Vocabulary load_vocabulary(const Path& folder, const TargetConfig& config, const ops::Backend& backend) {
  StoredWeights source(folder, config, backend);
  return read_vocabulary(source, config, source.tied());
}

Vocabulary random_vocabulary(const TargetConfig& config, const ops::Backend& backend, uint64_t seed) {
  RandomWeights source(backend, seed);
  return read_vocabulary(source, config, config.tied_embeddings);
}

Target Target::load(const Path& folder, ops::SharedBackend backend, std::optional<int64_t> layers,
                    const Progress& progress) {
  TargetConfig config = TargetConfig::read(folder);
  StoredWeights source(folder, config, *backend);
  return {std::move(config), std::move(backend), source, source.tied(), layers, progress};
}

Target Target::random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                      std::optional<int64_t> layers) {
  RandomWeights source(*backend, seed);
  return {config, std::move(backend), source, config.tied_embeddings, layers, no_progress};
}

Target::Target(TargetConfig config, ops::SharedBackend backend, WeightSource& source, bool tied,
               std::optional<int64_t> layers, const Progress& progress)
    : config_(std::move(config)), backend_(std::move(backend)), rotary_(config_.rotary.on(backend_->device())) {
  const int64_t count = std::min(layers.value_or(config_.layers), config_.layers);
  const auto report = [&](int64_t done) { progress("Loading the target", done, count + 1); };
  report(0);
  vocabulary_ = read_vocabulary(source, config_, tied);
  final_norm_ = read_final_norm(source, config_);
  for (int64_t layer = 0; layer < count; ++layer) {
    report(layer + 1);
    layers_.push_back(read_layer(source, config_, layer));
  }
  synchronize(current_stream(backend_->device()));  // other streams will read the weights
  report(count + 1);
}

void Target::truncate(int64_t layers) { layers_.resize(std::min(layers, std::ssize(layers_))); }

TargetOutput Target::forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& readout) const {
  PackedMixer mixer(*backend_, packing);
  return forward(tokens, packing.positions, mixer, readout);
}

TargetOutput Target::forward(const Tensor& tokens, const Tensor& positions, TokenMixer& mixer,
                             const OutputRequest& readout) const {
  int64_t depth = readout.final_hidden ? config_.layers : 0;
  for (const int64_t tap : readout.taps) {
    require(0 <= tap && tap < config_.layers, "Layer ", tap, " cannot be tapped: the target's are 0 to ",
            config_.layers - 1, ".");
    depth = std::max(depth, tap + 1);
  }
  TORCH_CHECK(depth <= std::ssize(layers_), "The pass needs ", depth, " layers, and ", layers_.size(), " are loaded");

  const ops::Backend& backend = *backend_;
  const Tensor rotation = ops::rotation_table(rotary_, positions);
  // The residual stream is stream + update. Each norm does the addition that is pending.
  Tensor stream = vocabulary_.embedding.index_select(0, tokens);
  Tensor update;
  const auto run = [&](int64_t layer, const ops::Norm& norm, const auto& weights) {
    const ops::Normed normed =
        ops::add_rms_norm(backend, stream, update, norm, std::visit(InputScaling{tokens.size(0)}, weights));
    stream = normed.sum;
    update.reset();
    update = std::visit(Sublayer{backend, config_, mixer, rotation, layer, normed.activation()}, weights);
  };

  TargetOutput output{.taps = readout.taps_out};
  if (!output.taps.defined())
    output.taps = stream.new_empty({tokens.size(0), std::ssize(readout.taps) * config_.hidden});
  for (int64_t layer = 0; layer < depth; ++layer) {
    run(layer, layers_[layer].mixer_norm, layers_[layer].mixer);
    run(layer, layers_[layer].mlp_norm, layers_[layer].mlp);
    for (int64_t i = 0; i < std::ssize(readout.taps); ++i) {
      if (readout.taps[i] != layer) continue;
      Tensor columns = output.taps.narrow(1, i * config_.hidden, config_.hidden);
      at::add_out(columns, stream, update);
    }
  }
  if (readout.final_hidden) output.final_hidden = ops::add_rms_norm(backend, stream, update, final_norm_).out;
  return output;
}

}  // namespace blockdraft
