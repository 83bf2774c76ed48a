// Experts that a checkpoint stores together, in one tensor for each of a layer's projections.
#pragma once

#include "base/safetensors.h"
#include "target/formats/weight_map.h"

namespace blockdraft {

/// Replaces each stack, with its scales and biases, by views under the names that experts have when stored apart.
/// Messages put `origin` before a tensor's name.
void unstack_experts(NamedTensors& tensors, const WeightMap& map, const std::string& origin);

}  // namespace blockdraft
