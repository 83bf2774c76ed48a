#include "target/layers/mixture.h"

#include "base/error.h"
#include "ops/moe/experts.h"
#include "target/layers/mlp.h"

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
  return {.gate_up = scope.linear(gate_up, scope.hidden()),
          .down = scope.linear(down, spec.expert_width),
          .chosen = spec.chosen,
          .renormalise = spec.renormalise};
}

class Mixture final : public Sublayer {
 public:
  Mixture(const MixtureSpec& spec, const WeightScope& scope)
      : router_(scope.unquantised_linear({{"gate", spec.experts}})), experts_(read_experts(spec, scope)) {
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
    if (shared_) shared = {.out = shared_->forward(context, x), .gate = ops::linear(backend, x, shared_gate_)};
    return ops::mix_experts(backend, x.values, ops::linear(backend, x, router_), experts_, shared);
  }

 private:
  ops::Linear router_;
  ops::Experts experts_;
  SharedSublayer shared_;
  ops::Linear shared_gate_;
};

}  // namespace

SharedSublayer MixtureSpec::load(const WeightScope& layer) const {
  return std::make_shared<Mixture>(*this, layer / "mlp");
}

SublayerCost MixtureSpec::cost(const SublayerLoad& load) const {
  return {.activations = chosen * (expert_width + load.hidden),
          .unused_weights = (experts - chosen) * 3 * expert_width * load.hidden};
}

}  // namespace blockdraft
