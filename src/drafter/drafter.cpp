#include "drafter/drafter.h"

#include <ATen/ops/cat.h>

#include "drafter/io/layout.h"
#include "ops/decode/sampling.h"
#include "ops/loss/head.h"
#include "ops/rowwise/swiglu.h"
#include "target/layers/rotary.h"

namespace blockdraft {

Blocks Blocks::slice(int64_t first, int64_t count) const {
  const int64_t size = anchors.block_size;
  return {.tokens = tokens.narrow(0, first * size, count * size),
          .positions = positions.narrow(0, first * size, count * size),
          .anchors = {anchors.indices.narrow(0, first, count), anchors.row_starts.narrow(0, first, count), size}};
}

Drafter::Drafter(DrafterConfig config, ops::SharedBackend backend, Vocabulary vocabulary, const Buckets& weights)
    : config_(std::move(config)),
      backend_(std::move(backend)),
      vocabulary_(std::move(vocabulary)),
      weights_(view_weights(config_, weights)),
      rotary_(config_.rotary().on(backend_->device())) {}

Drafter Drafter::load(const Path& folder, const Target& target) {
  const DrafterConfig config = read_drafter_config(folder, target.config());
  const Buckets weights = allocate_buckets(config, target.backend()->tensor_options());
  const Reductions reductions = read_drafter_weights(folder, config, weights);
  return {config, target.backend(), reductions.applied_to(target.vocabulary()), weights};
}

Drafter Drafter::random(const DrafterConfig& config, const Target& target, uint64_t seed) {
  const Buckets weights = allocate_buckets(config, target.backend()->tensor_options());
  initialize_weights(config, weights, seed);
  return {config, target.backend(), target.vocabulary(), weights};
}

Drafter Drafter::for_training() const {
  Drafter copy = *this;
  copy.training_ = true;
  return copy;
}

std::vector<ops::KeyValues> Drafter::encode(const Tensor& features, const Tensor& positions) const {
  const ops::Activation mixed = mix_features(features).activation();
  const Tensor table = rotation(positions);
  std::vector<ops::KeyValues> context(config_.layers.size());
  for (int64_t layer = 0; layer < std::ssize(context); ++layer) {
    context[layer] = project_context(layer, mixed, table).visible;
  }
  return context;
}

Tensor Drafter::draft(const Blocks& blocks, const std::vector<ops::KeyValues>& context) const {
  return draft(blocks, [&](int64_t layer, ops::AttentionInputs inputs) {
    inputs.context = context[layer];
    return ops::anchor_attention(backend(), inputs);
  });
}

Tensor Drafter::draft(const Blocks& blocks, const BlockAttention& attend) const {
  const Tensor table = rotation(blocks.positions);
  Residual stream = embed(blocks);
  for (int64_t layer = 0; layer < std::ssize(config_.layers); ++layer) {
    run_layer(layer, stream, blocks.anchors, table, {}, attend);
  }
  return finish(stream).out;
}

Tensor Drafter::predicting_slots(const Tensor& hidden) const {
  return hidden.unflatten(0, {-1, config_.block_size}).slice(1, -config_.drafts()).flatten(0, 1).contiguous();
}

Tensor Drafter::head_logits(const Tensor& hidden) const {
  Tensor logits = ops::linear(backend(), hidden, vocabulary_.head);
  const Scales& scales = config_.scales;
  if (scales.logits != 1) logits.mul_(scales.logits);
  if (scales.soft_cap > 0) logits.div_(scales.soft_cap).tanh_().mul_(scales.soft_cap);
  return logits;
}

Tensor Drafter::logits(const Tensor& hidden, const Tensor& anchors) const {
  const Tensor predicting = predicting_slots(hidden);
  Tensor logits = head_logits(predicting);
  variant().adjust_logits(*this, predicting, anchors, logits.unflatten(0, {anchors.size(0), -1}));
  return logits;
}

Tensor Drafter::guess(const Tensor& hidden, const Tensor& anchors, int64_t head_rows) const {
  if (!config_.has_own_head() && !vocabulary_.head.bias.defined())
    return ops::head_argmax(backend(), predicting_slots(hidden), vocabulary_.head, head_rows);
  const int64_t blocks = config_.blocks_in(head_rows);
  Tensors guesses;
  for (int64_t first = 0; first < anchors.size(0); first += blocks) {
    const Tensor slots = hidden.slice(0, first * config_.block_size, (first + blocks) * config_.block_size);
    guesses.push_back(ops::greedy(backend(), logits(slots, anchors.slice(0, first, first + blocks))));
  }
  return at::cat(guesses);
}

ops::Normed Drafter::mix_features(const Tensor& features) const {
  const ops::Scaling scaling = scaling_for(kv_rows(weights_.layers.front().qkv), features.size(0));
  return ops::add_rms_norm(backend(), project(features, weights_.fc), {}, norm(weights_.context_norm), scaling,
                           /*only_quantised=*/true);
}

LayerContext Drafter::project_context(int64_t layer, const ops::Activation& mixed, const Tensor& rotation) const {
  const auto& weights = weights_.layers[layer];
  ops::SavedLinear saved;
  const Tensor projected = project(mixed, kv_rows(weights.qkv), saved);  // the context skips input_norm
  const Tensor raw_keys = heads_of(projected, 0, config_.kv_heads);
  return {.raw_keys = raw_keys,
          .visible = {.keys = ops::norm_rope(backend(), raw_keys, norm(weights.key_norm), rotation),
                      .values = heads_of(projected, config_.kv_heads, config_.kv_heads)},
          .projection = saved};
}

Residual Drafter::embed(const Blocks& blocks) const {
  const Tensor rows = vocabulary_.embedding.index_select(0, blocks.tokens);
  return {.sum = config_.scales.embedding == 1 ? rows : rows.mul_(config_.scales.embedding)};
}

LayerActivations Drafter::run_layer(int64_t layer, Residual& stream, const ops::Anchors& anchors,
                                    const Tensor& rotation, const ops::KeyValues& context,
                                    const BlockAttention& attend) const {
  const auto& weights = weights_.layers[layer];
  LayerActivations kept;
  kept.input = norm_for(weights.qkv, stream, weights.input_norm);
  kept.around_attention = variant().pre_sublayer(*this, weights.around_attention, kept.input.out);
  const Tensor qkv =
      project({std::move(kept.around_attention.input), kept.input.quantised}, weights.qkv, kept.qkv_projection);
  kept.raw_queries = heads_of(qkv, 0, config_.heads);
  kept.raw_keys = heads_of(qkv, config_.heads, config_.kv_heads);
  kept.attention = {.queries = ops::norm_rope(backend(), kept.raw_queries, norm(weights.query_norm), rotation),
                    .block = {.keys = ops::norm_rope(backend(), kept.raw_keys, norm(weights.key_norm), rotation),
                              .values = heads_of(qkv, config_.heads + config_.kv_heads, config_.kv_heads)},
                    .context = context,
                    .anchors = anchors,
                    .visibility = config_.layers[layer]};
  kept.attended = attend ? attend(layer, kept.attention) : ops::anchor_attention(backend(), kept.attention);
  stream = {
      .sum = kept.input.sum,
      .update = variant().post_sublayer(*this, weights.around_attention, kept.around_attention,
                                        project(kept.attended.out.flatten(1), weights.output, kept.output_projection))};

  kept.middle = norm_for(weights.gate_up, std::exchange(stream, {}), weights.mlp_norm);
  kept.around_mlp = variant().pre_sublayer(*this, weights.around_mlp, kept.middle.out);
  kept.gate_up =
      project({std::move(kept.around_mlp.input), kept.middle.quantised}, weights.gate_up, kept.gate_up_projection);
  const ops::Activation activated =
      ops::swiglu(backend(), kept.gate_up, scaling_for(weights.down, kept.gate_up.size(0)));
  stream = {.sum = kept.middle.sum,
            .update = variant().post_sublayer(*this, weights.around_mlp, kept.around_mlp,
                                              project(activated, weights.down, kept.down_projection))};
  return kept;
}

ops::Normed Drafter::finish(const Residual& stream) const {
  return ops::add_rms_norm(backend(), stream.sum, stream.update, norm(weights_.final_norm));
}

Tensor Drafter::project(const Tensor& x, const Tensor& weight) const {
  return ops::linear(backend(), x, training_ ? ops::in_precision(backend(), {weight}) : ops::Linear{weight});
}

Tensor Drafter::project(const ops::Activation& x, const Tensor& weight, ops::SavedLinear& saved) const {
  return training_ ? ops::linear_and_save(backend(), x, weight, saved) : ops::linear(backend(), x, {weight});
}

ops::Scaling Drafter::scaling_for(const Tensor& weight, int64_t rows) const {
  return training_ ? ops::training_scaling(backend(), weight, rows) : ops::Scaling::kNone;
}

ops::Normed Drafter::norm_for(const Tensor& weight, const Residual& stream, const Tensor& gain) const {
  const ops::Scaling scaling =
      variant().has_pre_sublayer() ? ops::Scaling::kNone : scaling_for(weight, stream.sum.size(0));
  return ops::add_rms_norm(backend(), stream.sum, stream.update, norm(gain), scaling, /*only_quantised=*/true);
}

Tensor Drafter::heads_of(const Tensor& projected, int64_t first, int64_t heads) const {
  return projected.unflatten(1, {-1, config_.head_size}).narrow(1, first, heads);
}

}  // namespace blockdraft
