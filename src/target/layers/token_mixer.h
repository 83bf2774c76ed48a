// The only parts of a target in which tokens meet. Training and generation run the same layers with different mixers.
#pragma once

#include "ops/attention/causal_attention.h"
#include "ops/recurrent/gated_delta.h"

namespace blockdraft {

using at::Tensor;

/// Called once for each layer, in order. `layer` counts layers of both kinds; see TargetConfig::index_in_kind.
/// A result, [tokens, width], is the input of a layer with this `scaling`, and may be quantised so.
class TokenMixer {
 public:
  virtual ~TokenMixer() = default;

  /// As ops::causal_attention. q and k are contiguous, normed and rotated; v has a token stride of its own.
  virtual ops::Activation attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                                 const ops::AttentionPattern& pattern, ops::Scaling scaling) = 0;

  /// As ops::gated_delta: the convolution, the delta rule and the gated norm.
  virtual ops::Activation recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                                ops::Scaling scaling) = 0;
};

/// Whole rows, with nothing before them and nothing kept.
class PackedMixer final : public TokenMixer {
 public:
  PackedMixer(const ops::Backend& backend, ops::Packing packing) : backend_(backend), packing_(std::move(packing)) {}

  ops::Activation attend(int64_t /*layer*/, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern, ops::Scaling scaling) override {
    return ops::causal_attention(backend_, q, k, v, packing_, pattern, scaling);
  }

  ops::Activation recur(int64_t /*layer*/, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                        ops::Scaling scaling) override {
    return ops::gated_delta(backend_, inputs, weights, packing_, {}, scaling);
  }

 private:
  const ops::Backend& backend_;
  ops::Packing packing_;
};

}  // namespace blockdraft
