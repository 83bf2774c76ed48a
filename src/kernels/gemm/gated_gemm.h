// The first half of a gated MLP on Hopper: a GEMM that applies the activation to its sums, and writes only the result.
#pragma once

#include "kernels/common/types.h"
#include "kernels/rowwise/glu.h"

namespace blockdraft::kernels {

/// A thread block computes square tiles of the result. A cluster's blocks take tiles that lie one above the other.
constexpr int kGatedTileSide = 128;
constexpr int kGatedClusterBlocks = 2;

/// Either `values`, or `codes` with a scale for each row.
struct ScaledRows {
  const Bf16* values;
  const Fp8* codes;
  const float* scales;
};

/// The operands are contiguous, aligned to 16 bytes and in one precision. The width is a multiple of 8, and the depth
/// one of 16. FP8 terms are summed as with `Gemm::fast_sums`.
struct GatedGemm {
  ScaledRows x;       // [rows, depth]
  ScaledRows weight;  // [2 * width, depth], gate rows first
  Bf16* out;          // [rows, width]
  int rows;
  int width;
  int depth;
  Glu kind;
  int multiprocessors;
};
void run(const GatedGemm& arguments, Stream stream);

}  // namespace blockdraft::kernels
