#include "target/layers/layer.h"

#include "base/error.h"

namespace blockdraft {

Layer::Layer(const LayerSpec& spec, WeightSource& source, int64_t hidden, int64_t index) {
  const WeightScope scope(source, hidden, spec.norm, concat("layers.", index, "."));
  const auto load = [&](const auto& sublayer) { return sublayer.load(scope); };
  mixer_norm_ = scope.norm("input_layernorm", hidden);
  mlp_norm_ = scope.norm("post_attention_layernorm", hidden);
  mixer_ = std::visit(load, spec.mixer);
  mlp_ = std::visit(load, spec.mlp);
}

void Layer::forward(const SublayerContext& context, Residual& stream) const {
  const auto run = [&](const ops::Norm& norm, const Sublayer& sublayer) {
    const ops::Normed normed =
        ops::add_rms_norm(context.backend, stream.sum, stream.update, norm, sublayer.input_scaling(stream.sum.size(0)));
    stream = {.sum = normed.sum};  // frees the last update before the sublayer allocates
    stream.update = sublayer.forward(context, normed.activation());
  };
  run(mixer_norm_, *mixer_);
  run(mlp_norm_, *mlp_);
}

}  // namespace blockdraft
