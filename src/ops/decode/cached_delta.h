// Gated DeltaNet while decoding. Rejected tokens cannot be taken out of a recurrent state as they can out of a KV
// cache. So verifying a tree leaves the state alone and saves each node's update, and `fold_path` then applies the
// updates of the accepted path.
#pragma once

#include "ops/decode/step.h"
#include "ops/recurrent/gated_delta.h"

namespace blockdraft::ops {

struct DeltaCache {
  /// For steps of up to `max_sequences` sequences of `width` nodes.
  DeltaCache(const Backend& backend, const DeltaShape& shape, int64_t layers, int64_t max_sequences, int64_t width);

  static int64_t bytes_per_sequence(const Backend& backend, const DeltaShape& shape, int64_t layers, int64_t width);

  DeltaShape shape;
  Tensor states;  // [layers, max_sequences, value_heads, key_size, value_size] fp32
  Tensor recent;  // [layers, max_sequences, conv_taps - 1, channels]: the last tokens' qkv, oldest first

  // What the last tree saved for `fold_path`, each [layers, nodes, ...]. Empty if trees are one node wide.
  Tensor inputs;      // [channels]: qkv before the convolution
  Tensor features;    // [channels] fp32: q, k and v as the delta rule takes them
  Tensor log_decays;  // [value_heads] fp32: the sum of g from the root down to the node
  Tensor updates;     // [value_heads, value_size] fp32: the node adds k update^T to the state
};

/// As gated_delta, with each node continuing from its parent, and each root from the cache.
/// A step that is one node wide updates the cache at once; any other must be followed by `fold_path`.
Tensor cached_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                    const DeltaCache& cache, int64_t layer, const Step& step);

/// In every layer, advances each sequence along one path, [S, kPathLength], of the last step.
void fold_path(const Backend& backend, const DeltaCache& cache, const Step& step, const Tensor& paths);

}  // namespace blockdraft::ops
