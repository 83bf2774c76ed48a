#include "target/target.h"

#include <algorithm>
#include <limits>
#include <utility>

#include <ATen/ops/add.h>
#include <ATen/ops/scalar_tensor.h>

#include "target/formats/stored_weights.h"

namespace blockdraft {
namespace {

LayerRange first_layers(std::optional<int64_t> count) {
  return {.end = count.value_or(std::numeric_limits<int64_t>::max())};
}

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
  return load_stage(folder, std::move(backend), first_layers(layers), progress);
}

Target Target::load_stage(const Path& folder, ops::SharedBackend backend, LayerRange layers, const Progress& progress) {
  TargetConfig config = TargetConfig::read(folder);
  StoredWeights source(folder, config, *backend);
  return {std::move(config), std::move(backend), source, source.tied(), layers, progress};
}

Target Target::random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                      std::optional<int64_t> layers) {
  RandomWeights source(*backend, seed, /*packs_experts=*/config.packed_expert_bytes > 0);
  return {config, std::move(backend), source, config.tied_embeddings, first_layers(layers), no_progress};
}

Target::Target(TargetConfig config, ops::SharedBackend backend, WeightSource& source, bool tied, LayerRange range,
               const Progress& progress)
    : config_(std::move(config)), backend_(std::move(backend)), first_layer_(range.first) {
  range.end = std::min(range.end, config_.layers);
  for (const RotaryConfig& rotary : config_.rotaries) rotaries_.push_back(rotary.on(backend_->device()));
  const int64_t count = range.end - range.first;
  const auto report = [&](int64_t done) { progress("Loading the target", done, count + 1); };
  report(0);
  if (range.first == 0 || range.end == config_.layers) vocabulary_ = read_vocabulary(source, config_, tied);
  if (config_.normed_embedding) {
    embedding_norm_ = WeightScope(source, config_.hidden, config_.final_norm).norm_without_gain(config_.hidden);
  }
  final_norm_ = read_final_norm(source, config_);
  for (int64_t layer = range.first; layer < range.end; ++layer) {
    report(layer - range.first + 1);
    layers_.push_back(read_layer(source, config_, layer));
  }
  synchronize(current_stream(backend_->device()));  // other streams will read the weights
  report(count + 1);
}

void Target::truncate(int64_t end) {
  layers_.erase(layers_.begin() + std::clamp<int64_t>(end - first_layer_, 0, std::ssize(layers_)), layers_.end());
}

bool Target::move_to(const ops::SharedBackend& backend) {
  const bool is_alike = backend->device() == backend_->device() && backend->precision() == backend_->precision();
  if (is_alike) backend_ = backend;
  return is_alike;
}

TargetOutput Target::forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& request) const {
  PackedMixer mixer(*backend_, packing);
  return forward(tokens, packing.positions, mixer, request);
}

TargetOutput Target::forward(const Tensor& tokens, const Tensor& positions, TokenMixer& mixer,
                             const OutputRequest& request) const {
  int64_t depth = request.final_hidden ? config_.layers : 0;
  for (const int64_t tap : request.taps) {
    require(0 <= tap && tap < config_.layers, "Layer ", tap, " cannot be tapped: the target's are 0 to ",
            config_.layers - 1, ".");
    depth = std::max(depth, tap + 1);
  }
  Residual stream = embed(tokens);
  return forward_layers({.end = depth}, stream, positions, mixer, request);
}

Residual Target::embed(const Tensor& tokens) const {
  const Tensor rows = vocabulary_.embedding.index_select(0, tokens);
  if (config_.embedding_scale != 1) rows.mul_(at::scalar_tensor(config_.embedding_scale, rows.scalar_type()).item());
  return {.sum = embedding_norm_.weight.defined() ? ops::add_rms_norm(*backend_, rows, {}, embedding_norm_).out : rows};
}

Tensor Target::logits(const Tensor& final_hidden) const {
  return vocabulary_.cap.apply(ops::linear(*backend_, final_hidden, vocabulary_.head));
}

TargetOutput Target::forward_layers(LayerRange range, Residual& stream, const Tensor& positions, TokenMixer& mixer,
                                    const OutputRequest& request) const {
  const int64_t loaded_end = first_layer_ + std::ssize(layers_);
  TORCH_CHECK(first_layer_ <= range.first && range.end <= loaded_end, "The pass needs layers [", range.first, ", ",
              range.end, "), and [", first_layer_, ", ", loaded_end, ") are loaded");
  std::vector<Tensor> rotations;
  rotations.reserve(rotaries_.size());
  for (const ops::Rotary& rotary : rotaries_) rotations.push_back(ops::rotation_table(rotary, positions));

  TargetOutput output{.taps = request.taps_out};
  if (!output.taps.defined()) {
    output.taps = stream.sum.new_empty({stream.sum.size(0), std::ssize(request.taps) * config_.hidden});
  }
  for (int64_t layer = range.first; layer < range.end; ++layer) {
    layers_[layer - first_layer_].forward({*backend_, mixer, rotations, layer}, stream);
    for (int64_t tap = 0; tap < std::ssize(request.taps); ++tap) {
      if (request.taps[tap] != layer) continue;
      Tensor columns = output.taps.narrow(1, tap * config_.hidden, config_.hidden);
      at::add_out(columns, stream.sum, stream.update);
    }
  }
  if (request.final_hidden && range.end == config_.layers) {
    output.final_hidden = ops::add_rms_norm(*backend_, stream.sum, stream.update, final_norm_).out;
  }
  return output;
}

}  // namespace blockdraft
