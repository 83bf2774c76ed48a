// The first half of a gated MLP on Hopper: a GEMM that applies the activation to its sums, and writes only the result.
#pragma once

#include "kernels/common/types.h"
#include "kernels/rowwise/glu.h"

namespace blockdraft::kernels {

/// The operands are contiguous and aligned to 16 bytes. The width and the depth are multiples of 8.
struct GatedGemm {
  const Bf16* x;       // [rows, depth]
  const Bf16* weight;  // [2 * width, depth], gate rows first
  Bf16* out;           // [rows, width]
  int rows;
  int width;
  int depth;
  Glu kind;
  int multiprocessors;
};
void run(const GatedGemm& arguments, Stream stream);

}  // namespace blockdraft::kernels
