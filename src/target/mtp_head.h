// The multi-token predictor that Qwen3.5 and later ship in their checkpoints: one attention layer that drafts a token
// at a time, with the target's embedding and head.
#pragma once

#include "target/target.h"

namespace blockdraft {

class MtpHead {
 public:
  /// None for a kind of model that has no such head. Refuses one that is missing or cannot be read.
  static std::optional<MtpHead> load(const Path& folder, const Target& target);

  /// Each of `states` [rows, H] is the target's final hidden state at a position, or this head's own output for the
  /// position before. tokens [rows] int32 are those at the next positions. -> [rows, H], whose logits are for the
  /// tokens after those.
  Tensor forward(const Tensor& states, const Tensor& tokens, const Tensor& positions, TokenMixer& mixer) const;

  const Target& target() const { return target_; }

 private:
  struct Weights {
    ops::Norm embedding_norm;
    ops::Norm state_norm;
    ops::Linear merge;  // [H, 2 H]: the embedding, and then the state
    Layer layer;
    ops::Norm final_norm;
  };

  /// `source` has the head's tensors by their names without "mtp.".
  static Weights read_weights(WeightSource& source, const TargetConfig& config);
  MtpHead(const Target& target, WeightSource& source);

  const Target& target_;
  Weights weights_;
  std::vector<ops::Rotary> rotaries_;
};

}  // namespace blockdraft
