#include <ATen/Functions.h>

#include "ops/attention/anchor_attention.h"
#include "ops/attention/causal_attention.h"
#include "ops/attention/resumed_attention.h"
#include "ops/decode/cached_delta.h"
#include "tools/doctor/op_cases.h"

namespace blockdraft::doctor {
namespace {

using ops::Backend;

constexpr ops::DeltaShape kDeltaShape{1, 2, 128, 128, 4};

ops::KeyValues key_values(OpInputs& draw, int64_t tokens, int64_t head_size) {
  return {draw.normal({tokens, 1, head_size}), draw.normal({tokens, 1, head_size})};
}

Outputs causal_attention(const Backend& backend, OpInputs& draw) {
  const ops::Packing packing = ops::packing_of({140, 20}, backend.device());
  Outputs outputs;
  for (const int64_t size : {64, 128, 256, 512}) {
    const Tensor queries = draw.normal({160, 2, size});
    const ops::KeyValues context = key_values(draw, 160, size);
    for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(size)) {
      outputs.push_back(ops::causal_attention(backend, queries, context.keys, context.values, packing, {}, algorithm));
    }
  }
  return outputs;
}

/// One row takes our kernel, and on a GPU several take flash attention.
Outputs resumed_attention(const Backend& backend, OpInputs& draw) {
  const Tensor queries = draw.normal({40, 2, 128});
  const ops::KeyValues context = key_values(draw, 150, 128);
  const auto attend = [&](const std::vector<int64_t>& ends, const std::vector<int64_t>& wholes) {
    return ops::resumed_attention(backend, queries, ops::packing_of(ends, backend.device()), context,
                                  ops::packing_of(wholes, backend.device()));
  };
  return {attend({40}, {150}), attend({30, 10}, {80, 70})};
}

Outputs anchor_attention(const Backend& backend, OpInputs& draw) {
  Outputs outputs;
  for (const int64_t size : {64, 128}) {
    const ops::AttentionInputs inputs{
        .queries = draw.normal({5 * 16, 2, size}),
        .block = key_values(draw, 5 * 16, size),
        .context = key_values(draw, 200, size),
        .anchors = {draw.ints({3, 70, 139, 150, 199}), draw.ints({0, 0, 0, 140, 140}), 16}};
    ops::Attended attended;
    for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(size)) {
      attended = ops::anchor_attention(backend, inputs, algorithm);
      outputs.push_back(attended.out);
    }
    const auto zeros = [](const ops::KeyValues& like, at::ScalarType dtype) {
      return ops::KeyValues{at::zeros_like(like.keys, dtype), at::zeros_like(like.values, dtype)};
    };
    const ops::AttentionGradients gradients{at::zeros_like(inputs.queries), zeros(inputs.block, backend.dtype()),
                                            zeros(inputs.context, at::kFloat)};
    ops::anchor_attention_backward(backend, draw.normal(inputs.queries.sizes()), inputs, attended, gradients);
    outputs.insert(outputs.end(), {gradients.queries, gradients.block.keys, gradients.block.values,
                                   gradients.context.keys, gradients.context.values});
  }
  return outputs;
}

ops::DeltaWeights delta_weights(OpInputs& draw) {
  return {.shape = kDeltaShape,
          .conv = draw.floats({kDeltaShape.conv_taps, kDeltaShape.channels()}, 0.5),
          .decay_rate = draw.floats({kDeltaShape.value_heads}).exp(),
          .dt_bias = draw.floats({kDeltaShape.value_heads}).sub(4),
          .gain = draw.floats({kDeltaShape.value_size}, 0.25).add(1)};
}

ops::DeltaInputs delta_inputs(OpInputs& draw, int64_t tokens) {
  return {draw.normal({tokens, kDeltaShape.channels()}), draw.normal({tokens, kDeltaShape.value_width()}),
          draw.normal({tokens, kDeltaShape.value_heads}), draw.normal({tokens, kDeltaShape.value_heads})};
}

Outputs gated_delta(const Backend& backend, OpInputs& draw) {
  const ops::DeltaWeights weights = delta_weights(draw);
  return {ops::gated_delta(backend, delta_inputs(draw, 160), weights, ops::packing_of({140, 20}, backend.device()))};
}

Outputs cached_delta(const Backend& backend, OpInputs& draw) {
  constexpr int64_t kWidth = 9;
  const ops::DeltaWeights weights = delta_weights(draw);
  const ops::DeltaCache cache(backend, kDeltaShape, 1, OpInputs::kSequences, OpInputs::kSequences * kWidth);
  cache.states.copy_(draw.floats(cache.states.sizes(), 0.1));
  cache.recent.copy_(draw.normal(cache.recent.sizes()));
  Outputs outputs;
  for (const int64_t width : {int64_t{1}, kWidth}) {
    const ops::Step step = draw.step(width);
    outputs.push_back(
        ops::cached_delta(backend, delta_inputs(draw, OpInputs::kSequences * width), weights, cache, 0, step));
    if (width > 1) ops::fold_path(backend, cache, step, step.tree.paths.select(1, -1).contiguous());
  }
  outputs.insert(outputs.end(), {cache.states, cache.recent});
  return outputs;
}

/// The kernels write FP8, and the reference implementations do not.
Outputs block_scaled_mixers(const Backend& backend, OpInputs& draw) {
  constexpr ops::Scaling kScaling = ops::Scaling::kBlocks;
  Outputs outputs;
  const auto keep = [&](const ops::Activation& out) {
    outputs.push_back(out.values.defined() ? out.values : ops::dequantise(out.quantised));
  };
  const ops::Packing packing = ops::packing_of({30, 10}, backend.device());
  for (const int64_t size : {128, 256, 512}) {
    const Tensor queries = draw.normal({40, 2, size});
    const ops::KeyValues context = key_values(draw, 40, size);
    for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(size)) {
      keep(ops::causal_attention(backend, queries, context.keys, context.values, packing, {}, kScaling, algorithm));
    }
  }
  const ops::DeltaWeights weights = delta_weights(draw);
  keep(ops::gated_delta(backend, delta_inputs(draw, 40), weights, packing, {}, kScaling));
  const ops::DeltaCache cache(backend, kDeltaShape, 1, OpInputs::kSequences, 0);
  const ops::Step step = draw.step(1);
  keep(ops::cached_delta(backend, delta_inputs(draw, OpInputs::kSequences), weights, cache, 0, step, kScaling));
  return outputs;
}

}  // namespace

std::vector<OpCase> mixer_cases() {
  return {{"causal_attention", causal_attention}, {"resumed_attention", resumed_attention},
          {"anchor_attention", anchor_attention}, {"gated_delta", gated_delta},
          {"cached_delta", cached_delta},         {"block-scaled mixers", block_scaled_mixers, OpCase::kFp8Blocks}};
}

}  // namespace blockdraft::doctor
