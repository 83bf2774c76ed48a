// Experts that a checkpoint stores in four bits. They stay so in memory, whichever layout it has.
#pragma once

#include <optional>

#include "target/formats/quantised_matrix.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

/// `parts` end to end, if `matrices` has a matrix for each, and all have four bits and like groups of neighbouring
/// columns.
std::optional<ops::Linear> keep_four_bits(const std::vector<TensorSpec>& parts,
                                          const std::vector<const QuantisedMatrix*>& matrices, at::Device device);

}  // namespace blockdraft
