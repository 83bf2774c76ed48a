// The row-scaled FP8 GEMM for GPUs on which no library has a sound one.
#pragma once

#include "ops/gemm/gemm.h"

namespace blockdraft::ops {

/// Runs the block-scaled kernel, with each row of `left` keeping its scale through all blocks, and then applies the
/// scales of `right`. Both operands have row scales, the columns are a multiple of 16, and there is no bias.
void row_scaled_gemm(const Backend& backend, const Gemm& problem);

}  // namespace blockdraft::ops
