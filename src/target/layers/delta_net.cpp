#include "target/layers/delta_net.h"

#include <ATen/ops/cat.h>

#include "kernels/recurrent/gated_delta.h"

namespace blockdraft {
namespace {

constexpr int64_t kAlignedColumns = 8;  // kernels take rows of a multiple of this

ops::DeltaWeights read_rule(const ops::DeltaShape& shape, const WeightScope& scope) {
  const Tensor conv = scope.fp32("conv1d.weight", {shape.channels(), 1, shape.conv_taps}, 0, 0.5);
  return {.shape = shape,
          .conv = conv.squeeze(1).t().contiguous(),
          .decay_rate = scope.fp32("A_log", {shape.value_heads}, 1, 1).exp(),
          .dt_bias = scope.fp32("dt_bias", {shape.value_heads}, -4.5, 1.5),
          // Unlike the family's other gains, this one is stored as it is used.
          .gain = scope.fp32("norm.weight", {shape.value_size}, 1, WeightScope::kVectorDeviation),
          .eps = scope.norm_eps()};
}

class DeltaNet final : public Sublayer {
 public:
  DeltaNet(const ops::DeltaShape& shape, const WeightScope& scope)
      : in_(scope.linear({{"in_proj_qkv", shape.channels()}, {"in_proj_z", shape.value_width()}}, scope.hidden())),
        ab_(scope.unquantised_linear({{"in_proj_a", shape.value_heads}, {"in_proj_b", shape.value_heads}})),
        rule_(read_rule(shape, scope)),
        out_(scope.linear({{"out_proj", scope.hidden()}}, shape.value_width())) {
    if (!in_.format.quantised() && ab_.format.rows % kAlignedColumns == 0) {
      in_ = {.weight = at::cat({in_.weight, std::exchange(ab_, {}).weight}), .frozen = true};
    }
  }

  ops::Scaling input_scaling(int64_t tokens) const override { return in_.input_scaling(tokens); }

  Tensor forward(const SublayerContext& context, const ops::Activation& x) const override {
    const ops::Backend& backend = context.backend;
    const ops::DeltaShape& shape = rule_.shape;
    const Tensor projected = ops::linear(backend, x, in_);
    const int64_t ab_start = shape.channels() + shape.value_width();
    const auto ab = (ab_.weight.defined() ? ops::linear(backend, x, ab_) : projected.slice(1, ab_start)).chunk(2, 1);
    const ops::DeltaInputs inputs{.qkv = projected.slice(1, 0, shape.channels()),
                                  .z = projected.slice(1, shape.channels(), ab_start),
                                  .a = ab[0],
                                  .b = ab[1]};
    return project_output(context, context.mixer.recur(context.layer, inputs, rule_, out_.input_scaling(ab[0].size(0))),
                          out_);
  }

 private:
  ops::Linear in_;
  ops::Linear ab_;  // never quantised. If the other is not either, it holds these rows too, which spares a GEMM
  ops::DeltaWeights rule_;
  ops::Linear out_;
};

}  // namespace

SharedSublayer DeltaNetSpec::load(const WeightScope& layer) const {
  return std::make_shared<DeltaNet>(shape, layer / "linear_attn");
}

SublayerCost DeltaNetSpec::cost(const SublayerLoad& /*load*/) const {
  const int64_t chunk_bytes =
      shape.key_heads * kernels::kChunkKeysBytes + shape.value_heads * kernels::kChunkMixingBytes;
  return {.activations = shape.channels() + 2 * shape.value_width() + chunk_bytes / kernels::kDeltaChunk / 2,
          .mixing_flops = 6 * shape.key_size * shape.value_width()};  // reading, updating and querying the state
}

}  // namespace blockdraft
