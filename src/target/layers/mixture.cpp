#include "target/layers/mixture.h"

#include <cmath>

#include "base/error.h"
#include "ops/moe/experts.h"

namespace blockdraft {
namespace {

ops::Experts read_experts(const MixtureSpec& spec, const WeightScope& scope) {
  WeightScope::Outputs gate_up;
  WeightScope::Outputs down;
  for (int64_t expert = 0; expert < spec.experts; ++expert) {
    gate_up.emplace_back(concat("experts.", expert, ".gate_proj"), spec.expert_width);
    gate_up.emplace_back(concat("experts.", expert, ".up_proj"), spec.expert_width);
    down.emplace_back(concat("experts.", expert, ".down_proj"), scope.hidden());
  }
  return {.gate_up = scope.linear(gate_up, scope.hidden(), spec.biased, Storage::kExperts),
          .down = scope.linear(down, spec.expert_width, spec.biased, Storage::kExperts),
          .chosen = spec.chosen,
          .renormalise = spec.renormalise,
          .activation = spec.activation};
}

/// For an MLP whose result is only a part of its sublayer's.
SublayerContext for_part(SublayerContext context) {
  context.may_add_to_residual = false;
  return context;
}

class Mixture final : public Sublayer {
 public:
  Mixture(const MixtureSpec& spec, const WeightScope& scope)
      : router_(scope.unquantised_linear({{spec.router, spec.experts}}, spec.biased)),
        experts_(read_experts(spec, scope)) {
    if (spec.shared_width == 0) return;
    shared_ = MlpSpec{spec.shared_width}.load(scope, "shared_expert");
    shared_gate_ = scope.unquantised_linear({{"shared_expert_gate", 1}});
  }

  ops::Scaling input_scaling(int64_t tokens) const override {
    return shared_ ? shared_->input_scaling(tokens) : ops::Scaling::kNone;
  }

  Tensor forward(const SublayerContext& context, const ops::Activation& x) const override {
    const ops::Backend& backend = context.backend;
    ops::SharedExpert shared;
    if (shared_)
      shared = {.out = shared_->forward(for_part(context), x), .gate = ops::linear(backend, x, shared_gate_)};
    return ops::mix_experts(backend, x.values, ops::linear(backend, x, router_), experts_, shared);
  }

 private:
  ops::Linear router_;
  ops::Experts experts_;
  SharedSublayer shared_;
  ops::Linear shared_gate_;
};

class MlpWithExperts final : public Sublayer {
 public:
  MlpWithExperts(const MlpWithExpertsSpec& spec, const WeightScope& layer)
      : mlp_(spec.mlp.load(layer)),
        after_mlp_(layer.norm("post_feedforward_layernorm_1", layer.hidden())),
        before_experts_(layer.norm("pre_feedforward_layernorm_2", layer.hidden())),
        after_experts_(layer.norm("post_feedforward_layernorm_2", layer.hidden())),
        before_router_(layer.norm("router", layer.hidden(), "scale")),
        router_(layer.unquantised_linear({{spec.mixture.router, spec.mixture.experts}})),
        experts_(read_experts(spec.mixture, layer)) {
    experts_.scales = layer.fp32("router.per_expert_scale", {spec.mixture.experts}, 1, WeightScope::kVectorDeviation);
  }

  ops::Scaling input_scaling(int64_t tokens) const override { return mlp_->input_scaling(tokens); }

  Tensor forward(const SublayerContext& context, const ops::Activation& x) const override {
    const ops::Backend& backend = context.backend;
    const Tensor& residual = context.residual;
    const auto normed = [&](const Tensor& rows, const ops::Norm& norm) {
      return ops::add_rms_norm(backend, rows, {}, norm).out;
    };
    const Tensor logits =
        ops::linear(backend, normed(residual, before_router_), router_).div_(std::sqrt(residual.size(1)));
    const Tensor mixed = ops::mix_experts(backend, normed(residual, before_experts_), logits, experts_);
    return normed(mlp_->forward(for_part(context), x), after_mlp_).add_(normed(mixed, after_experts_));
  }

 private:
  SharedSublayer mlp_;
  ops::Norm after_mlp_;
  ops::Norm before_experts_;
  ops::Norm after_experts_;
  ops::Norm before_router_;
  ops::Linear router_;
  ops::Experts experts_;
};

}  // namespace

SharedSublayer MixtureSpec::load(const WeightScope& layer) const {
  return std::make_shared<Mixture>(*this, layer / "mlp");
}

SublayerCost MixtureSpec::cost(const SublayerLoad& load) const {
  return {.activations = chosen * (expert_width + load.hidden),
          .unused_weights = (experts - chosen) * 3 * expert_width * load.hidden};
}

SharedSublayer MlpWithExpertsSpec::load(const WeightScope& layer) const {
  return std::make_shared<MlpWithExperts>(*this, layer);
}

SublayerCost MlpWithExpertsSpec::cost(const SublayerLoad& load) const {
  SublayerCost cost = mixture.cost(load);
  cost.activations += mlp.cost(load).activations + 2 * load.hidden;
  return cost;
}

}  // namespace blockdraft
