// Qwen's official FP8 checkpoints: e4m3 values, with a scale for each block of 128 x 128. They can stay in that form.
#pragma once

#include <optional>

#include "target/formats/quantised_matrix.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

constexpr ScaleBlock kFp8Block{kernels::kScaleBlock, kernels::kScaleBlock};

/// `parts` joined on the device and still quantised, if the backend can multiply by them as they are stored.
/// `matrices` has the matrix of each part, or null for one that is not quantised.
std::optional<ops::Linear> keep_fp8_blocks(const std::vector<TensorSpec>& parts,
                                           const std::vector<const QuantisedMatrix*>& matrices,
                                           const ops::Backend& backend);

}  // namespace blockdraft
