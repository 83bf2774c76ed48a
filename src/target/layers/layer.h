// One layer of a target: a token mixer and an MLP, each after an RMSNorm and each adding to the residual stream.
#pragma once

#include <optional>
#include <variant>

#include "target/layers/attention.h"
#include "target/layers/delta_net.h"
#include "target/layers/mixture.h"
#include "target/layers/mlp.h"

namespace blockdraft {

/// All that sets one layer apart from another. Nothing about a layer is a property of the whole model.
struct LayerSpec {
  using Mixer = std::variant<AttentionSpec, DeltaNetSpec>;
  using Mlp = std::variant<MlpSpec, MixtureSpec, MlpWithExpertsSpec>;

  NormSpec norm;
  Mixer mixer;
  Mlp mlp;
  std::optional<NormSpec> post_norm;  // of each sublayer's output, before it is added
  bool scaled = false;                // the stream that leaves the layer is multiplied by its "layer_scalar"
};

/// The residual stream, [tokens, H], is sum + update. The next norm does that addition, which saves a pass.
struct Residual {
  Tensor sum;
  Tensor update;  // undefined before the first sublayer, and after one whose GEMM has added to the sum
};

class Layer {
 public:
  Layer(const LayerSpec& spec, WeightSource& source, int64_t hidden, int64_t index);

  /// It may overwrite the tensor that `stream.sum` holds.
  void forward(SublayerContext context, Residual& stream) const;

 private:
  ops::Norm mixer_norm_;
  ops::Norm mlp_norm_;
  ops::Norm mixer_post_norm_;  // these two if they have weights
  ops::Norm mlp_post_norm_;
  SharedSublayer mixer_;
  SharedSublayer mlp_;
  double scale_ = 1;
};

}  // namespace blockdraft
