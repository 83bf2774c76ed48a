#include "target/layers/attention.h"

#include "ops/rowwise/rope.h"
#include "ops/rowwise/sigmoid_gate.h"

namespace blockdraft {
namespace {

class Attention final : public Sublayer {
 public:
  Attention(const AttentionSpec& spec, const WeightScope& scope)
      : spec_(spec),
        qkv_(scope.linear(projections(), scope.hidden(), spec.qkv_bias)),
        q_norm_(head_norm(scope, "q_norm")),
        k_norm_(head_norm(scope, "k_norm")),
        v_norm_(spec.v_norm ? scope.norm_without_gain(spec.head_size) : ops::Norm()),
        pattern_{spec.window, spec.sinks ? scope.fp32("sinks", {spec.heads}, 0, 1) : Tensor()},
        out_(scope.linear({{"o_proj", scope.hidden()}}, spec.heads * spec.head_size, spec.output_bias)) {}

  ops::Scaling input_scaling(int64_t tokens) const override { return qkv_.input_scaling(tokens); }
  bool reads_only_quantised() const override { return true; }

  Tensor forward(const SublayerContext& context, const ops::Activation& x) const override {
    const ops::Backend& backend = context.backend;
    const Tensor& rotation = context.rotations[spec_.rotary];
    const int64_t size = spec_.head_size;
    const auto qkv =
        ops::linear(backend, x, qkv_)
            .split_with_sizes({spec_.heads * query_size(), kv_width(), spec_.v_proj ? kv_width() : 0, gate_width()}, 1);
    const auto query_and_gate = qkv[0].unflatten(1, {-1, query_size()}).split(size, 2);
    const Tensor q = ops::norm_rope(backend, query_and_gate[0], q_norm_,
                                    context.rotations[spec_.query_rotary.value_or(spec_.rotary)]);
    const Tensor k = ops::norm_rope(backend, qkv[1].unflatten(1, {-1, size}), k_norm_, rotation);
    Tensor v = qkv[spec_.v_proj ? 2 : 1].unflatten(1, {-1, size});
    if (spec_.v_norm) v = ops::norm_rope(backend, v, v_norm_, /*rotation=*/rotation.narrow(1, 0, 0));
    const ops::Scaling scaling = out_.input_scaling(x.rows());
    if (spec_.gate == AttentionSpec::kNoGate) {
      return project_output(context, context.mixer.attend(context.layer, q, k, v, pattern_, scaling), out_);
    }
    const Tensor heads =
        context.mixer.attend(context.layer, q, k, v, pattern_, ops::Scaling::kNone).values.view(q.sizes());
    const Tensor gate = spec_.gate == AttentionSpec::kGateInQProj ? query_and_gate[1] : qkv[3].unflatten(1, {-1, size});
    return project_output(context, ops::sigmoid_gate(backend, heads, gate, scaling), out_);
  }

 private:
  /// With the gate in q_proj, each query head is followed by its gate.
  int64_t query_size() const {
    return spec_.gate == AttentionSpec::kGateInQProj ? 2 * spec_.head_size : spec_.head_size;
  }
  int64_t kv_width() const { return spec_.kv_heads * spec_.head_size; }
  int64_t gate_width() const { return spec_.gate == AttentionSpec::kGateProj ? spec_.heads * spec_.head_size : 0; }

  WeightScope::Outputs projections() const {
    WeightScope::Outputs all{{"q_proj", spec_.heads * query_size()}, {"k_proj", kv_width()}};
    if (spec_.v_proj) all.emplace_back("v_proj", kv_width());
    if (gate_width() > 0) all.emplace_back("gate_proj", gate_width());
    return all;
  }

  ops::Norm head_norm(const WeightScope& scope, const std::string& module) const {
    if (!spec_.qk_norm) return {};
    return spec_.qk_gains ? scope.norm(module, spec_.head_size) : scope.norm_without_gain(spec_.head_size);
  }

  AttentionSpec spec_;
  ops::Linear qkv_;
  ops::Norm q_norm_;
  ops::Norm k_norm_;
  ops::Norm v_norm_;
  ops::AttentionPattern pattern_;
  ops::Linear out_;
};

}  // namespace

SharedSublayer AttentionSpec::load(const WeightScope& layer) const {
  return std::make_shared<Attention>(*this, layer / "self_attn");
}

SublayerCost AttentionSpec::cost(const SublayerLoad& load) const {
  const int64_t reach = window > 0 ? std::min(window, load.tokens) : load.tokens;
  const int64_t twice_the_mean_keys = 2 * reach - reach * (reach - 1) / std::max<int64_t>(load.tokens, 1);
  const int64_t for_gate = load.in_fp8 ? 1 : 2;  // the gate, and its result unless that is quantised
  return {.activations = ((3 + (gate != kNoGate ? for_gate : 0)) * heads + 4 * kv_heads) * head_size,
          .mixing_flops = 2 * twice_the_mean_keys * heads * head_size};
}

}  // namespace blockdraft
