#include "ops/attention/anchor_attention.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "kernels/attention/anchor_attention.h"
#include "ops/attention/anchor_attention_reference.h"
#include "ops/attention/heads.h"
#include "ops/noise.h"

namespace blockdraft::ops {
namespace {

void check_like(const KeyValues& actual, at::IntArrayRef sizes) {
  TORCH_CHECK(actual.keys.sizes() == sizes && actual.values.sizes() == sizes,
              "Anchor attention takes keys and values of ", sizes, ", not ", actual.keys.sizes(), " and ",
              actual.values.sizes());
}

void check(const AttentionInputs& inputs) {
  const auto& [queries, block, context, anchors, visibility] = inputs;
  const int64_t slots = anchors.indices.size(0) * anchors.block_size;
  const int64_t kv_heads = block.keys.size(1);
  TORCH_CHECK(queries.dim() == 3 && queries.size(0) == slots && queries.size(1) % kv_heads == 0, "Queries of ",
              queries.sizes(), " do not fit ", slots, " slots and ", kv_heads, " KV heads");
  TORCH_CHECK(anchors.row_starts.sizes() == anchors.indices.sizes(), "Each anchor needs a row start");
  TORCH_CHECK(visibility.window >= 0, "A window cannot be negative");
  check_like(block, {slots, kv_heads, queries.size(2)});
  check_like(context, {context.keys.size(0), kv_heads, queries.size(2)});
}

bool aligned(const KeyValues& x) { return has_aligned_tokens(x.keys) && has_aligned_tokens(x.values); }

bool has_kernel(const AttentionInputs& inputs) {
  const int64_t head_size = inputs.queries.size(2);
  return (head_size == 64 || head_size == 128) && has_aligned_tokens(inputs.queries) && aligned(inputs.block) &&
         aligned(inputs.context);
}

template <class T>
kernels::KeyValueHeads<T> pair_of(const KeyValues& x) {
  return {heads_of<T>(x.keys), heads_of<T>(x.values)};
}

kernels::AnchorAttention arguments_of(const Backend& backend, const AttentionInputs& inputs, const Attended& attended,
                                      AttentionAlgorithm algorithm = AttentionAlgorithm::kWideTiles) {
  const auto& [queries, block, context, anchors, visibility] = inputs;
  const int64_t no_limit = context.keys.size(0) + anchors.block_size;
  return {.queries = heads_of<const kernels::Bf16>(queries),
          .block = pair_of<const kernels::Bf16>(block),
          .context = pair_of<const kernels::Bf16>(context),
          .anchors = dense(anchors.indices),
          .row_starts = dense(anchors.row_starts),
          .out = dense(attended.out),
          .log_sum_exp = dense(attended.log_sum_exp),
          .blocks = static_cast<int>(anchors.indices.size(0)),
          .block_size = static_cast<int>(anchors.block_size),
          .tokens = static_cast<int>(context.keys.size(0)),
          .heads = static_cast<int>(queries.size(1)),
          .kv_heads = static_cast<int>(block.keys.size(1)),
          .head_size = static_cast<int>(queries.size(2)),
          .window = static_cast<int>(visibility.window > 0 ? std::min(visibility.window, no_limit) : no_limit),
          .causal = visibility.causal,
          .options = kernel_options(backend, algorithm)};
}

int64_t trial_blocks(const AttentionInputs& real) {
  return ceil_div(trial_size(real.queries.size(0)), real.anchors.block_size);
}

/// Inputs for tuning: one long row, where attention takes the most time, with its anchors spread evenly.
AttentionInputs trial_inputs(const AttentionInputs& real) {
  const int64_t tokens = trial_size(real.context.keys.size(0));
  const int64_t blocks = trial_blocks(real);
  const int64_t slots = blocks * real.anchors.block_size;
  const auto like = [](const Tensor& x, int64_t length) { return noise({length, x.size(1), x.size(2)}, x.options()); };
  const auto pair = [&](int64_t length) {
    return KeyValues{like(real.block.keys, length), like(real.block.values, length)};
  };
  const Tensor indices = at::arange(blocks, real.anchors.indices.options()).mul_(tokens).floor_divide_(blocks);
  return {like(real.queries, slots),
          pair(slots),
          pair(tokens),
          {indices, indices.new_zeros({blocks}), real.anchors.block_size},
          real.visibility};
}

AttentionAlgorithm tuned_algorithm(const Backend& backend, const AttentionInputs& inputs) {
  const auto& [queries, block, context, anchors, visibility] = inputs;
  const std::vector<AttentionAlgorithm> algorithms = own_algorithms(queries.size(2));
  if (context.keys.size(0) < kLeastTunedTokens) return algorithms.front();
  const std::string key =
      concat("anchor attention ", trial_size(context.keys.size(0)), " ", trial_blocks(inputs), "x", anchors.block_size,
             " ", queries.size(1), "/", block.keys.size(1), "x", queries.size(2), " window ", visibility.window);
  return fastest_algorithm(backend, key, algorithms, [&]() -> AttentionTrial {
    return [&backend, trial = trial_inputs(inputs)](AttentionAlgorithm algorithm) {
      anchor_attention(backend, trial, algorithm);
    };
  });
}

}  // namespace

Attended anchor_attention(const Backend& backend, const AttentionInputs& inputs,
                          std::optional<AttentionAlgorithm> algorithm) {
  check(inputs);
  if (!backend.fuses("anchor attention", has_kernel(inputs))) return reference::anchor_attention(inputs);
  const Tensor& queries = inputs.queries;
  Attended attended{queries.new_empty(queries.sizes()), queries.new_empty(queries.sizes().slice(0, 2), at::kFloat)};
  launch(backend, arguments_of(backend, inputs, attended, algorithm ? *algorithm : tuned_algorithm(backend, inputs)));
  return attended;
}

void anchor_attention_backward(const Backend& backend, const Tensor& grad_out, const AttentionInputs& inputs,
                               const Attended& attended, const AttentionGradients& gradients) {
  check(inputs);
  TORCH_CHECK(grad_out.sizes() == inputs.queries.sizes() && gradients.queries.sizes() == inputs.queries.sizes(),
              "The gradients of the output and of the queries must be ", inputs.queries.sizes());
  check_like(gradients.block, inputs.block.keys.sizes());
  check_like(gradients.context, inputs.context.keys.sizes());
  const bool supported = has_kernel(inputs) && has_aligned_tokens(grad_out) && has_aligned_tokens(gradients.queries) &&
                         aligned(gradients.block) && aligned(gradients.context);
  if (!backend.fuses("anchor attention backward", supported)) {
    return reference::anchor_attention_backward(grad_out, inputs, attended, gradients);
  }

  using KeyGradients = kernels::AnchorAttentionKeyGradients;
  const kernels::AnchorAttention forward = arguments_of(backend, inputs, attended);
  const Tensor mean_grads = attended.log_sum_exp.new_empty(attended.log_sum_exp.sizes());
  const Tensor visible = inputs.anchors.indices.new_empty({2, grad_out.size(0), 2});
  const Tensor turns = visible.new_zeros({ceil_div(forward.tokens, KeyGradients::kKeysPerTile), forward.kv_heads});
  const kernels::AttentionNotes notes{dense(mean_grads), static_cast<kernels::Span*>(visible.data_ptr())};
  launch(backend, kernels::AnchorAttentionQueryGradients{forward, dense(grad_out), notes,
                                                         heads_of<kernels::Bf16>(gradients.queries)});
  launch(backend, KeyGradients{forward, dense(grad_out), notes, dense(turns), pair_of<kernels::Bf16>(gradients.block),
                               pair_of<float>(gradients.context)});
}

}  // namespace blockdraft::ops
