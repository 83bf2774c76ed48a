#include "target/layers/mlp.h"

#include "ops/gemm/gated_linear.h"

namespace blockdraft {
namespace {

class Mlp final : public Sublayer {
 public:
  Mlp(const MlpSpec& spec, const WeightScope& scope)
      : activation_(spec.activation),
        gate_up_(scope.linear({{"gate_proj", spec.width}, {"up_proj", spec.width}}, scope.hidden(), spec.bias)),
        down_(scope.linear({{"down_proj", scope.hidden()}}, spec.width, spec.bias)) {}

  ops::Scaling input_scaling(int64_t tokens) const override { return gate_up_.input_scaling(tokens); }
  bool reads_only_quantised() const override { return true; }

  Tensor forward(const SublayerContext& context, const ops::Activation& x) const override {
    const ops::Backend& backend = context.backend;
    return project_output(context, ops::gated_linear(backend, x, gate_up_, down_.input_scaling(x.rows()), activation_),
                          down_);
  }

 private:
  ops::Glu activation_;
  ops::Linear gate_up_;
  ops::Linear down_;
};

}  // namespace

SharedSublayer MlpSpec::load(const WeightScope& layer, const std::string& module) const {
  return std::make_shared<Mlp>(*this, layer / module);
}

// In FP8 the SwiGLU's output is small enough to reuse memory that the token mixer has freed. A fused kernel needs less
// than this, but a run's other sizes of micro-batch may not take that kernel.
SublayerCost MlpSpec::cost(const SublayerLoad& load) const { return {.activations = (load.in_fp8 ? 2 : 3) * width}; }

}  // namespace blockdraft
