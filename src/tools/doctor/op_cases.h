// One small call of every op, in a shape that its kernel takes.
#pragma once

#include "tools/doctor/op_inputs.h"

namespace blockdraft::doctor {

using Outputs = std::vector<Tensor>;

struct OpCase {
  enum Kind {
    kBf16,
    kFp8,        // runs in that precision, and is compared with unquantised fp32
    kFp8Blocks,  // multiplies block-scaled weights, or writes their inputs
  };

  std::string name;
  /// Draws its inputs, and returns all that the op computes from them. Outputs of integer types must match exactly.
  Outputs (*run)(const ops::Backend& backend, OpInputs& draw);
  Kind kind = kBf16;
};

/// GEMMs and the ops of a layer that work row by row.
std::vector<OpCase> layer_cases();
/// Attention over packed rows, and the delta rule.
std::vector<OpCase> mixer_cases();
/// Losses, the drafter's variants and the optimizers.
std::vector<OpCase> training_cases();
std::vector<OpCase> decoding_cases();

}  // namespace blockdraft::doctor
