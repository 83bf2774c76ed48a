// The norm between a target's last layer and its head, for a family that is known only by its weights.
#pragma once

#include "target/formats/stored_vocabulary.h"

namespace blockdraft {

struct FinalNorm {
  bool centres = false;  // LayerNorm, and not RMSNorm
  double eps = 0;
  at::Tensor gain;  // [H] fp32, with any multiplier of the logits that the head does not apply
  at::Tensor bias;  // the same, or undefined

  /// Those that the stored weights could stand for, the most usual first.
  static std::vector<FinalNorm> candidates(const StoredVocabulary& stored, double eps);

  FinalNorm to(at::Device device) const;
  /// [tokens, H] -> [tokens, H] fp32
  at::Tensor apply(const at::Tensor& states) const;
};

}  // namespace blockdraft
