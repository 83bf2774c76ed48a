// Half of a layer: its token mixer or its MLP. Each kind has a file in this folder with a spec, which has two methods:
//   load(scope)   reads its weights from the layer's scope, and returns the Sublayer
//   cost(load)    returns its SublayerCost
#pragma once

#include <memory>
#include <span>

#include "target/layers/token_mixer.h"
#include "target/layers/weight_scope.h"

namespace blockdraft {

/// What a pass gives to each sublayer besides its input.
struct SublayerContext {
  const ops::Backend& backend;
  TokenMixer& mixer;
  std::span<const Tensor> rotations;  // a table for each of TargetConfig::rotaries
  int64_t layer;
  Tensor residual;                   // [tokens, H]: the sublayer's input before its norm
  bool may_add_to_residual = false;  // false if anything else is to be done with its result first
};

class Sublayer {
 public:
  virtual ~Sublayer() = default;

  /// How it wants an input of so many tokens quantised, so that the norm before it can do that.
  virtual ops::Scaling input_scaling(int64_t tokens) const = 0;
  /// Whether it reads nothing but the quantised input, if there is one.
  virtual bool reads_only_quantised() const { return false; }
  /// From the normed input [tokens, H], what it adds to the residual stream. Undefined if it has added that itself.
  virtual Tensor forward(const SublayerContext& context, const ops::Activation& x) const = 0;
};

/// A sublayer's last GEMM, and the result of its `forward`. It adds to the residual where that is allowed and faster.
Tensor project_output(const SublayerContext& context, const ops::Activation& x, const ops::Linear& layer);

using SharedSublayer = std::shared_ptr<const Sublayer>;

struct SublayerLoad {
  int64_t tokens = 0;  // in one row
  int64_t hidden = 0;
  bool in_fp8 = false;
};

/// What its weights' shapes do not tell, for one token.
struct SublayerCost {
  int64_t activations = 0;     // elements that the allocator holds
  int64_t mixing_flops = 0;    // of attention or the delta rule, on average over the row
  int64_t unused_weights = 0;  // those of the experts that the token does not take
};

}  // namespace blockdraft
