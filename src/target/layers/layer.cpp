#include "target/layers/layer.h"

#include "base/error.h"

namespace blockdraft {

Layer::Layer(const LayerSpec& spec, WeightSource& source, int64_t hidden, int64_t index) {
  const std::string stem = concat("layers.", index, ".");
  const WeightScope scope(source, hidden, spec.norm, stem);
  const auto load = [&](const auto& sublayer) { return sublayer.load(scope); };
  mixer_norm_ = scope.norm("input_layernorm", hidden);
  mlp_norm_ = scope.norm(spec.post_norm ? "pre_feedforward_layernorm" : "post_attention_layernorm", hidden);
  if (spec.post_norm) {
    const WeightScope after(source, hidden, *spec.post_norm, stem);
    mixer_post_norm_ = after.norm("post_attention_layernorm", hidden);
    mlp_post_norm_ = after.norm("post_feedforward_layernorm", hidden);
  }
  mixer_ = std::visit(load, spec.mixer);
  mlp_ = std::visit(load, spec.mlp);
  if (!spec.scaled) return;
  const Tensor scale = scope.fp32("layer_scalar", {1}, 1, WeightScope::kVectorDeviation);
  if (!scale.is_meta()) scale_ = scale.item<double>();
}

void Layer::forward(SublayerContext context, Residual& stream) const {
  const auto run = [&](const ops::Norm& norm, const Sublayer& sublayer, const ops::Norm& post_norm) {
    const ops::Normed normed =
        ops::add_rms_norm(context.backend, stream.sum, stream.update, norm, sublayer.input_scaling(stream.sum.size(0)),
                          sublayer.reads_only_quantised());
    stream = {.sum = normed.sum};  // frees the last update before the sublayer allocates
    context.residual = normed.sum;
    // A norm after the sublayer needs its result by itself, and the scale is applied to the sum and the update apart.
    context.may_add_to_residual = !post_norm.weight.defined() && scale_ == 1;
    stream.update = sublayer.forward(context, normed.activation());
    if (post_norm.weight.defined())
      stream.update = ops::add_rms_norm(context.backend, stream.update, {}, post_norm).out;
  };
  run(mixer_norm_, *mixer_, mixer_post_norm_);
  run(mlp_norm_, *mlp_, mlp_post_norm_);
  if (scale_ != 1) stream = {stream.sum.mul_(scale_), stream.update.mul_(scale_)};
}

}  // namespace blockdraft
