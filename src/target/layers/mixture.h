// Mixtures of gated experts behind a softmax router, in place of an MLP or beside one.
#pragma once

#include "target/layers/mlp.h"

namespace blockdraft {

struct MixtureSpec {
  int64_t experts = 0;
  int64_t chosen = 0;  // for each token
  int64_t expert_width = 0;
  int64_t shared_width = 0;  // of a gated expert that all tokens pass through; 0 if there is none
  bool renormalise = false;  // the chosen experts' weights sum to 1
  bool biased = false;       // the router and the experts
  ops::Glu activation = ops::Glu::kSwiGlu;
  const char* router = "gate";  // its module

  int64_t width_per_token() const { return chosen * expert_width + shared_width; }

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

/// The MLP and the experts each have a norm on both sides, and their outputs are added. The router has a norm too, and
/// a scale for each expert.
struct MlpWithExpertsSpec {
  MlpSpec mlp;
  MixtureSpec mixture;

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
