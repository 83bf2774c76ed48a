// The two tables that a drafter borrows from its target.
#pragma once

#include "ops/gemm/linear.h"

namespace blockdraft {

struct Vocabulary {
  at::Tensor embedding;  // [V, H]
  ops::Linear head;      // [V, H]
};

}  // namespace blockdraft
