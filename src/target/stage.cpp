#include "target/stage.h"

#include <ATen/ops/add.h>

namespace blockdraft {

TargetConfig with_only(LayerRange layers, TargetConfig config) {
  const auto specs = config.layer_specs.begin();
  config.layer_specs = std::vector(specs + layers.first, specs + layers.end);
  config.layers = layers.size();
  return config;
}

bool runs_capturable(std::span<const ops::SharedBackend> backends, const std::function<void()>& work) {
  if (backends.empty()) {
    work();
    return true;
  }
  bool others = false;
  return backends.front()->runs_capturable([&] { others = runs_capturable(backends.subspan(1), work); }) && others;
}

Stage::Stage(const TargetConfig& config, StageSpec spec, WeightSource& source,
             const std::function<void(int64_t)>& on_layer)
    : backend_(std::move(spec.backend)), first_layer_(spec.layers.first) {
  for (const RotaryConfig& rotary : config.rotaries) rotaries_.push_back(rotary.on(backend_->device()));
  if (spec.layers.end == config.layers) final_norm_ = read_final_norm(source, config);
  for (int64_t layer = spec.layers.first; layer < spec.layers.end; ++layer) {
    on_layer(layer - first_layer_);
    layers_.push_back(read_layer(source, config, layer));
  }
  synchronize(current_stream(backend_->device()));  // other streams will read the weights
  on_layer(spec.layers.size());
}

void Stage::truncate(int64_t end) {
  if (end >= layers().end) return;
  layers_.erase(layers_.begin() + std::max<int64_t>(end - first_layer_, 0), layers_.end());
  final_norm_ = {};
}

TargetOutput Stage::forward(int64_t end, Residual& stream, const Tensor& positions, TokenMixer& mixer,
                            const OutputRequest& request) const {
  std::vector<Tensor> rotations;
  rotations.reserve(rotaries_.size());
  for (const ops::Rotary& rotary : rotaries_) rotations.push_back(ops::rotation_table(rotary, positions));

  const int64_t hidden = stream.sum.size(1);
  TargetOutput output{.taps = request.taps_out};
  if (!output.taps.defined()) {
    output.taps = stream.sum.new_empty({stream.sum.size(0), std::ssize(request.taps) * hidden});
  }
  for (int64_t layer = first_layer_; layer < std::min(end, layers().end); ++layer) {
    layers_[layer - first_layer_].forward({*backend_, mixer, rotations, layer}, stream);
    for (int64_t tap = 0; tap < std::ssize(request.taps); ++tap) {
      if (request.taps[tap] != layer) continue;
      Tensor columns = output.taps.narrow(1, tap * hidden, hidden);
      stream.update.defined() ? at::add_out(columns, stream.sum, stream.update) : columns.copy_(stream.sum);
    }
  }
  if (request.final_hidden && final_norm_.weight.defined()) {
    output.final_hidden = ops::add_rms_norm(*backend_, stream.sum, stream.update, final_norm_).out;
  }
  return output;
}

}  // namespace blockdraft
