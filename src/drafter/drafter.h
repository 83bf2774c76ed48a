// The drafter's forward pass.
#pragma once

#include <functional>
#include <vector>

#include "drafter/variants/variant.h"
#include "ops/rowwise/rope.h"
#include "target/layers/layer.h"
#include "target/target.h"
#include "target/vocabulary.h"

namespace blockdraft {

/// Blocks to be drafted, each `block_size` slots long. Slot k predicts the token at its own position, anchor + k,
/// or in a shifted variant the one after it.
struct Blocks {
  Tensor tokens;     // [blocks * block_size] int32: each block's anchor token, then mask tokens
  Tensor positions;  // [blocks * block_size] int32
  ops::Anchors anchors;

  int64_t count() const { return anchors.indices.size(0); }
  Tensor anchor_tokens() const { return tokens.view({-1, anchors.block_size}).select(1, 0).contiguous(); }
  Blocks slice(int64_t first, int64_t count) const;
};

/// The keys and values that one layer projects from the target's features.
struct LayerContext {
  Tensor raw_keys;  // before norm and RoPE
  ops::KeyValues visible;
  ops::SavedLinear projection;
};

/// What a layer computed, all of which its backward pass reads.
struct LayerActivations {
  ops::Normed input;
  SublayerActivations around_attention;
  Tensor raw_queries;
  Tensor raw_keys;
  ops::AttentionInputs attention;
  ops::Attended attended;
  ops::Normed middle;
  SublayerActivations around_mlp;
  Tensor gate_up;
  ops::SavedLinear qkv_projection;
  ops::SavedLinear output_projection;
  ops::SavedLinear gate_up_projection;
  ops::SavedLinear down_projection;
};

/// Replaces anchor attention for a caller that keeps the context itself, as a KV cache does. `inputs.context` is empty.
using BlockAttention = std::function<ops::Attended(int64_t layer, const ops::AttentionInputs& inputs)>;

class Drafter {
 public:
  /// Computes with `weights` in place, so it follows an optimizer's updates.
  Drafter(DrafterConfig config, ops::SharedBackend backend, Vocabulary vocabulary, const Buckets& weights);

  /// Reads either layout, and refuses a drafter made for another target.
  static Drafter load(const Path& folder, const Target& target);
  static Drafter random(const DrafterConfig& config, const Target& target, uint64_t seed);

  /// A view of the same weights whose GEMMs use FP8 if the backend does. Any other Drafter never uses FP8, so that it
  /// is evaluated as it will be served.
  Drafter for_training() const;

  /// features [tokens, taps * H], positions [tokens] int32 -> each layer's keys and values.
  std::vector<ops::KeyValues> encode(const Tensor& features, const Tensor& positions) const;

  /// The hidden state of every slot, [blocks * block_size, H], ready for the target's head.
  Tensor draft(const Blocks& blocks, const std::vector<ops::KeyValues>& context) const;
  Tensor draft(const Blocks& blocks, const BlockAttention& attend) const;

  /// The rows of `draft`'s result that predict a token: [blocks * drafts, H].
  Tensor predicting_slots(const Tensor& hidden) const;

  /// [rows, H] -> [rows, V] by the target's head, scaled and capped, and without what a variant adds.
  Tensor head_logits(const Tensor& hidden) const;
  /// From `draft`'s result and the anchors' tokens [blocks] int32 -> [blocks * drafts, V]. A variant whose head reads
  /// the token before a slot is given the likeliest one.
  Tensor logits(const Tensor& hidden, const Tensor& anchors) const;
  /// The argmax of `logits`, [blocks * drafts] int32. Only about `head_rows` rows of logits exist at a time.
  Tensor guess(const Tensor& hidden, const Tensor& anchors, int64_t head_rows) const;

  // The stages of `encode` and `draft`, for training, which keeps what they compute.
  Tensor rotation(const Tensor& positions) const { return ops::rotation_table(rotary_, positions); }
  ops::Normed mix_features(const Tensor& features) const;
  LayerContext project_context(int64_t layer, const ops::Activation& mixed, const Tensor& rotation) const;
  Residual embed(const Blocks& blocks) const;
  LayerActivations run_layer(int64_t layer, Residual& stream, const ops::Anchors& anchors, const Tensor& rotation,
                             const ops::KeyValues& context, const BlockAttention& attend = {}) const;
  ops::Normed finish(const Residual& stream) const;
  Tensor project(const Tensor& x, const Tensor& weight) const;
  /// How a projection takes an input of so many rows, and the gradient of its output.
  ops::Scaling scaling_for(const Tensor& weight, int64_t rows) const;

  /// Heads [first, first + heads) of a projection's output, as a view [rows, heads, head_size].
  Tensor heads_of(const Tensor& projected, int64_t first, int64_t heads) const;
  /// The key and value rows of a tensor shaped like the `qkv` weight.
  Tensor kv_rows(const Tensor& qkv) const { return qkv.slice(0, config_.query_width()); }
  ops::Norm norm(const Tensor& gain) const { return {.weight = gain, .eps = config_.norm_eps}; }

  const DrafterConfig& config() const { return config_; }
  const Variant& variant() const { return *config_.variant; }
  const ops::Backend& backend() const { return *backend_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const DrafterWeights& weights() const { return weights_; }

 private:
  Tensor project(const ops::Activation& x, const Tensor& weight, ops::SavedLinear& saved) const;
  /// The residual addition and the norm before a sublayer whose first projection has this `weight`.
  ops::Normed norm_for(const Tensor& weight, const Residual& stream, const Tensor& gain) const;

  DrafterConfig config_;
  ops::SharedBackend backend_;
  Vocabulary vocabulary_;
  DrafterWeights weights_;
  ops::Rotary rotary_;
  bool training_ = false;
};

}  // namespace blockdraft
