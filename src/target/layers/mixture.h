// A mixture of SwiGLU experts, behind a softmax router.
#pragma once

#include "target/layers/sublayer.h"

namespace blockdraft {

struct MixtureSpec {
  int64_t experts = 0;
  int64_t chosen = 0;  // for each token
  int64_t expert_width = 0;
  int64_t shared_width = 0;  // of a gated expert that all tokens pass through; 0 if there is none
  bool renormalise = false;  // the chosen experts' weights sum to 1

  int64_t width_per_token() const { return chosen * expert_width + shared_width; }

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
