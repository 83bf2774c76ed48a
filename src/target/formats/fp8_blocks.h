// Qwen's official FP8 checkpoints: e4m3 values, with a scale for each block of 128 x 128.
#pragma once

#include "target/formats/quantisation.h"

namespace blockdraft {

/// Ends the name of a matrix's scales. Despite the name, the values are multiplied by them.
constexpr const char* kFp8ScaleSuffix = "_scale_inv";

const Quantisation& fp8_blocks();

}  // namespace blockdraft
