// The gated MLP.
#pragma once

#include "ops/rowwise/swiglu.h"
#include "target/layers/sublayer.h"

namespace blockdraft {

struct MlpSpec {
  int64_t width = 0;
  bool bias = false;
  ops::Glu activation = ops::Glu::kSwiGlu;

  SharedSublayer load(const WeightScope& layer, const std::string& module = "mlp") const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
