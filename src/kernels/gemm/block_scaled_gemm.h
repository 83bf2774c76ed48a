// The GEMM for FP8 checkpoints with 128 x 128 block scales, on GPUs for which cuBLASLt has none.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

/// out = x W^T in block-scaled FP8, on any GPU from sm_89 on. The depth is a multiple of 128.
struct BlockScaledGemm {
  const Fp8* x;           // [rows, depth]
  const float* x_scales;  // [depth / 128, rows]
  int64_t x_scale_stride;
  const Fp8* weight;           // [columns, depth], with columns a multiple of 16
  const float* weight_scales;  // [columns / 128, depth / 128]
  int64_t weight_scale_stride;
  Bf16* out;
  int64_t out_stride;
  int rows;
  int columns;
  int depth;
};
void run(const BlockScaledGemm& arguments, Stream stream);

}  // namespace blockdraft::kernels
