// Gated DeltaNet, the recurrent token mixer of hybrid models. ops/recurrent/gated_delta.h has its equations.
#pragma once

#include "target/layers/sublayer.h"

namespace blockdraft {

struct DeltaNetSpec {
  ops::DeltaShape shape;

  SharedSublayer load(const WeightScope& layer) const;
  SublayerCost cost(const SublayerLoad& load) const;
};

}  // namespace blockdraft
