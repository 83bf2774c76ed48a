// The drafter's parameters. They live in a few flat buckets, which are the unit of optimizer sharding and of gradient
// exchange: bucket 0 holds the context encoder, and bucket i + 1 layer i.
#pragma once

#include <vector>

#include "base/safetensors.h"
#include "drafter/config.h"
#include "ops/gradient.h"

namespace blockdraft {

using at::Tensor;
using Buckets = std::vector<Tensor>;

constexpr int kContextBucket = 0;
constexpr int bucket_of_layer(int64_t layer) { return static_cast<int>(layer) + 1; }

template <class T>
struct DrafterLayerOf {
  T input_norm;
  T qkv;  // query rows, then key rows, then value rows
  T query_norm;
  T key_norm;
  T output;
  T mlp_norm;
  T gate_up;
  T down;
  std::vector<T> around_attention;  // the variant's `sublayer_parameters`, as are the next
  std::vector<T> around_mlp;
};

template <class T>
struct DrafterOf {
  T fc;  // [H, taps * H]: mixes the target's features
  T context_norm;
  std::vector<DrafterLayerOf<T>> layers;
  T final_norm;         // in the last layer's bucket
  std::vector<T> head;  // the variant's `head_parameters`, in the same bucket
};

using DrafterWeights = DrafterOf<Tensor>;
using DrafterGradients = DrafterOf<ops::Gradient>;

/// In elements. Checkpoints store buckets as they are, so their order and padding are part of that format.
std::vector<int64_t> bucket_sizes(const DrafterConfig& config);

/// Zeros, each padded so that it splits into `shards` equal, aligned parts.
Buckets allocate_buckets(const DrafterConfig& config, at::TensorOptions options, int64_t shards = 1);

/// These three are views of the buckets.
DrafterWeights view_weights(const DrafterConfig& config, const Buckets& buckets);
DrafterGradients view_gradients(const DrafterConfig& config, const Buckets& buckets, bool empty);
NamedTensors view_by_name(const DrafterConfig& config, const Buckets& buckets);

/// Matrices from N(0, 0.02) and gains of 1, unless the variant says otherwise. The backbone is the same for all
/// variants.
void initialize_weights(const DrafterConfig& config, const Buckets& buckets, uint64_t seed);

}  // namespace blockdraft
