#include "drafter/backward.h"

#include <ATen/ops/zeros.h>

#include "drafter/labels.h"
#include "ops/rowwise/swiglu.h"

namespace blockdraft {
namespace {

constexpr int64_t kChoiceRows = 1024;  // of the target's logits at a time

/// The labels to learn. The teacher and the head's capacity go by the batch's own, which include these.
Tensor labels_for(const Drafter& drafter, const Loss& loss, const DrafterBatch& batch) {
  if (!loss.target_labels) return batch.labels;
  const Tensor choices = ops::head_argmax(drafter.backend(), batch.teacher, drafter.vocabulary().head, kChoiceRows);
  return target_labels(batch.labels, batch.blocks.anchors.indices, choices);
}

class TrainingPass {
 public:
  TrainingPass(const Drafter& drafter, const Objective& objective, const DrafterBatch& batch,
               DrafterGradients& gradients, const BucketHooks& hooks)
      : drafter_(drafter.for_training()),
        objective_(objective),
        backend_(drafter.backend()),
        config_(drafter.config()),
        variant_(drafter.variant()),
        batch_(batch),
        gradients_(gradients),
        hooks_(hooks),
        context_rotation_(drafter.rotation(batch.positions)) {
    hooks_.need_weights(kContextBucket);
    mixed_ = drafter_.mix_features(batch.features);
    if (objective.needs_teacher()) {
      const Vocabulary& vocabulary = drafter.vocabulary();
      // A head in FP8 shifts the logits, which a cap would not ignore.
      const ops::Head head = vocabulary.cap.soft_cap > 0 ? vocabulary.head : objective.head();
      teacher_.emplace(backend_, batch.teacher, head, batch.blocks.anchors.indices, batch.labels, vocabulary.cap);
    }
  }

  /// Both passes for some of the blocks. All chunks attend to one context, so the gradients of its keys and values are
  /// summed over the chunks, and go further back only with the `last`.
  void run_chunk(const Blocks& blocks, const Tensor& labels, const Tensor& totals, bool last) {
    const int64_t layers = std::ssize(config_.layers);
    // First, since an activation could split the memory that the last logits left, and these would then need more.
    Tensor logits = objective_.allocate_logits(blocks.count(), batch_.capacity);
    const Tensor rotation = drafter_.rotation(blocks.positions);
    Residual stream = drafter_.embed(blocks);
    std::vector<LayerActivations> kept;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer == std::ssize(contexts_)) begin_layer(layer);
      kept.push_back(drafter_.run_layer(layer, stream, blocks.anchors, rotation, contexts_[layer].visible));
    }
    Tensor grad = loss_backward(drafter_.finish(std::exchange(stream, {})), blocks, labels, logits, totals);
    logits.reset();  // the layers' backward passes reuse it

    for (int64_t layer = layers - 1; layer >= 0; --layer, kept.pop_back()) {
      grad = mlp_backward(layer, kept.back(), grad);
      grad = attention_backward(layer, kept.back(), rotation, grad);
      if (!last) continue;
      context_backward(layer);
      hooks_.gradient_ready(bucket_of_layer(layer));
    }
    if (last) features_backward();
  }

 private:
  /// Runs once for each layer, in the first chunk: projects the context's keys and values.
  void begin_layer(int64_t layer) {
    hooks_.need_weights(bucket_of_layer(layer));
    contexts_.push_back(drafter_.project_context(layer, mixed_.activation(), context_rotation_));
    const Tensor& keys = contexts_.back().raw_keys;
    grad_contexts_.push_back({at::zeros(keys.sizes(), keys.options().dtype(at::kFloat)),
                              at::zeros(keys.sizes(), keys.options().dtype(at::kFloat))});
  }

  Tensor loss_backward(const ops::Normed& hidden, const Blocks& blocks, const Tensor& labels, const Tensor& logits,
                       const Tensor& totals) {
    const BlockLabels block_labels{labels, blocks.anchor_tokens(), batch_.capacity, teacher_ ? &*teacher_ : nullptr};
    return ops::add_rms_norm_backward(
        backend_, objective_.forward_backward(hidden.out, block_labels, logits, totals, gradients_.head), {},
        hidden.sum, drafter_.norm(drafter_.weights().final_norm), gradients_.final_norm);
  }

  Tensor mlp_backward(int64_t layer, const LayerActivations& kept, const Tensor& grad_stream) {
    const auto& weights = drafter_.weights().layers[layer];
    auto& gradients = gradients_.layers[layer];
    const Tensor grad_output = variant_.post_sublayer_backward(drafter_, weights.around_mlp, kept.around_mlp,
                                                               grad_stream, gradients.around_mlp);
    const ops::Activation grad_gate_up = ops::swiglu_backward(
        backend_, ops::saved_linear_backward(backend_, grad_output, weights.down, kept.down_projection, gradients.down),
        kept.gate_up, drafter_.scaling_for(weights.gate_up, kept.gate_up.size(0)));
    const Tensor grad_input =
        ops::saved_linear_backward(backend_, grad_gate_up, weights.gate_up, kept.gate_up_projection, gradients.gate_up);
    const Tensor grad_normed = variant_.pre_sublayer_backward(drafter_, weights.around_mlp, kept.around_mlp,
                                                              kept.middle.out, grad_input, gradients.around_mlp);
    return ops::add_rms_norm_backward(backend_, grad_normed, grad_stream, kept.middle.sum,
                                      drafter_.norm(weights.mlp_norm), gradients.mlp_norm);
  }

  Tensor attention_backward(int64_t layer, const LayerActivations& kept, const Tensor& rotation,
                            const Tensor& grad_stream) {
    const auto& weights = drafter_.weights().layers[layer];
    auto& gradients = gradients_.layers[layer];
    const Tensor grad_output = variant_.post_sublayer_backward(
        drafter_, weights.around_attention, kept.around_attention, grad_stream, gradients.around_attention);
    const Tensor grad_attended =
        ops::saved_linear_backward(backend_, grad_output, weights.output, kept.output_projection, gradients.output);

    const Tensor grad_qkv = grad_stream.new_empty({grad_stream.size(0), weights.qkv.size(0)});
    const ops::AttentionGradients rotated{
        .queries = grad_stream.new_empty(kept.raw_queries.sizes()),
        .block = {.keys = grad_stream.new_empty(kept.raw_keys.sizes()),
                  .values = drafter_.heads_of(grad_qkv, config_.heads + config_.kv_heads, config_.kv_heads)},
        .context = grad_contexts_[layer]};
    ops::anchor_attention_backward(backend_, grad_attended.view_as(kept.attended.out), kept.attention, kept.attended,
                                   rotated);
    ops::norm_rope_backward(backend_, rotated.queries, kept.raw_queries, drafter_.norm(weights.query_norm), rotation,
                            drafter_.heads_of(grad_qkv, 0, config_.heads), gradients.query_norm);
    ops::norm_rope_backward(backend_, rotated.block.keys, kept.raw_keys, drafter_.norm(weights.key_norm), rotation,
                            drafter_.heads_of(grad_qkv, config_.heads, config_.kv_heads), gradients.key_norm);

    const Tensor grad_input =
        ops::saved_linear_backward(backend_, grad_qkv, weights.qkv, kept.qkv_projection, gradients.qkv);
    const Tensor grad_normed = variant_.pre_sublayer_backward(drafter_, weights.around_attention, kept.around_attention,
                                                              kept.input.out, grad_input, gradients.around_attention);
    return ops::add_rms_norm_backward(backend_, grad_normed, grad_stream, kept.input.sum,
                                      drafter_.norm(weights.input_norm), gradients.input_norm);
  }

  void context_backward(int64_t layer) {
    const auto& weights = drafter_.weights().layers[layer];
    auto& gradients = gradients_.layers[layer];
    const Tensor grad_projected = mixed_.sum.new_empty({mixed_.sum.size(0), 2 * config_.kv_width()});
    ops::norm_rope_backward(backend_, grad_contexts_[layer].keys, contexts_[layer].raw_keys,
                            drafter_.norm(weights.key_norm), context_rotation_,
                            drafter_.heads_of(grad_projected, 0, config_.kv_heads), gradients.key_norm);
    drafter_.heads_of(grad_projected, config_.kv_heads, config_.kv_heads).copy_(grad_contexts_[layer].values);

    // The blocks have already written this gradient, so the context adds to it.
    ops::Gradient kv_gradient{.sum = drafter_.kv_rows(gradients.qkv.sum), .empty = false};
    const Tensor grad_mixed = ops::saved_linear_backward(backend_, grad_projected, drafter_.kv_rows(weights.qkv),
                                                         contexts_[layer].projection, kv_gradient);
    grad_mixed_ = grad_mixed_.defined() ? grad_mixed_.add_(grad_mixed) : grad_mixed;
  }

  void features_backward() {
    const Tensor grad = ops::add_rms_norm_backward(
        backend_, grad_mixed_, {}, mixed_.sum, drafter_.norm(drafter_.weights().context_norm), gradients_.context_norm);
    ops::linear_weight_gradient(backend_, grad, batch_.features, gradients_.fc);
    hooks_.gradient_ready(kContextBucket);
  }

  const Drafter drafter_;
  const Objective& objective_;
  const ops::Backend& backend_;
  const DrafterConfig& config_;
  const Variant& variant_;
  const DrafterBatch& batch_;
  DrafterGradients& gradients_;
  const BucketHooks& hooks_;

  Tensor context_rotation_;
  std::optional<Teacher> teacher_;
  ops::Normed mixed_;
  Tensor grad_mixed_;
  std::vector<LayerContext> contexts_;
  std::vector<ops::KeyValues> grad_contexts_;  // fp32, summed over the chunks
};

}  // namespace

void forward_backward(const Drafter& drafter, const Objective& objective, const DrafterBatch& batch,
                      int64_t chunk_blocks, DrafterGradients& gradients, const Tensor& totals,
                      const BucketHooks& hooks) {
  const int64_t blocks = batch.blocks.count();
  TORCH_CHECK(blocks > 0, "A batch needs a block, if only an unused one");
  const Tensor labels = labels_for(drafter, objective.loss(), batch);
  TrainingPass pass(drafter, objective, batch, gradients, hooks);
  for (int64_t first = 0; first < blocks; first += chunk_blocks) {
    const int64_t count = std::min(chunk_blocks, blocks - first);
    pass.run_chunk(batch.blocks.slice(first, count), labels.narrow(0, first, count), totals, first + count == blocks);
  }
}

}  // namespace blockdraft
