// Gated DeltaNet while decoding. Rejected tokens cannot be taken out of a recurrent state as they can out of a KV
// cache. So verifying a tree leaves the state alone and saves each node's update, and `fold_path` then applies the
// updates of the accepted path.
#pragma once

#include "kernels/decode/cached_delta.h"
#include "ops/decode/step.h"
#include "ops/recurrent/gated_delta.h"

namespace blockdraft::ops {

using kernels::kPaddingRow;
using kernels::kStepsPerWrite;

/// How many updates of a sequence are deferred after one more step.
constexpr int32_t deferred_after_step(int32_t count) { return count % kStepsPerWrite + 1; }

struct DeltaCache {
  /// `tree_nodes` is the most that all trees of a step have together, or 0 if trees are one node wide.
  DeltaCache(const Backend& backend, const DeltaShape& shape, int64_t layers, int64_t max_sequences,
             int64_t tree_nodes);

  static int64_t bytes_per_sequence(Precision precision, const DeltaShape& shape, int64_t layers);
  static int64_t bytes_per_tree_node(Precision precision, const DeltaShape& shape, int64_t layers);

  /// Gives a sequence the state of one that has seen no token, or that of another. Neither may have deferred updates.
  void clear(int64_t sequence) const;
  void copy(int64_t from, int64_t to) const;
  /// Applies a sequence's `count` deferred updates.
  void settle(int64_t sequence, int64_t count) const;

  DeltaShape shape;
  Tensor states;  // [layers, max_sequences, value_heads, key_size, value_size] fp32
  Tensor recent;  // [layers, max_sequences, conv_taps - 1, channels]: the last tokens' qkv, oldest first

  // The deferred updates, each [layers, max_sequences, ...] fp32. They start as zeros, which are updates that change
  // nothing, and only the kernel writes them. Undefined if it does not take the shape.
  Tensor deferred_keys;        // [key_heads, kStepsPerWrite, key_size]
  Tensor deferred_updates;     // [value_heads, kStepsPerWrite, value_size]
  Tensor deferred_log_decays;  // [value_heads, kStepsPerWrite]: from the state to each step

  // What the last tree saved for `fold_path`, each [layers, nodes, ...]. Empty if trees are one node wide.
  Tensor inputs;      // [channels]: qkv before the convolution
  Tensor features;    // [channels] fp32: q, k and v as the delta rule takes them
  Tensor log_decays;  // [value_heads] fp32: the sum of g from the root down to the node
  Tensor updates;     // [value_heads, value_size] fp32: the node adds k update^T to the state
};

/// As gated_delta, with each node continuing from its parent, and each root from the cache.
/// A step that is one node wide updates the cache at once; any other must be followed by `fold_path`.
///
/// Writing a state costs as much as reading it. So given `step.deferred`, a step that is one node wide may only save
/// its update. The caller keeps count with `deferred_after_step`, and calls `settle` before any other use of the state.
Tensor cached_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                    const DeltaCache& cache, int64_t layer, const Step& step);

/// The same, for a layer whose input has this `scaling`. The kernels quantise only by blocks, since several thread
/// blocks share a row.
Activation cached_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                        const DeltaCache& cache, int64_t layer, const Step& step, Scaling scaling);

/// In every layer, advances each sequence along one path, [S, kPathLength], of the last step.
void fold_path(const Backend& backend, const DeltaCache& cache, const Step& step, const Tensor& paths);

}  // namespace blockdraft::ops
