// The arguments of the block convolution's kernels. ops/variants/block_convolution.h has the equation.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kMaxConvolutionSize = 4;
constexpr int kMaxConvolutionGroup = 256;  // the channels of one warp

struct ConvolutionWeights {
  const Bf16* base;  // [size, width]
  Bf16* deltas;      // [rows, size, width / group]
  int64_t delta_stride;
  int size;   // at most block_size
  int group;  // a power of two, and at least 8
  int block_size;
};

struct BlockConvolution {
  const Bf16* x;  // [rows, width]
  ConvolutionWeights weights;
  Bf16* out;  // [rows, width]
  int rows;
  int width;
};
void run(const BlockConvolution& arguments, Stream stream);

struct BlockConvolutionBackward {
  const Bf16* grad_out;        // [rows, width]
  const Bf16* x;               // [rows, width]
  ConvolutionWeights weights;  // the deltas are overwritten with their gradient
  Bf16* grad_x;                // [rows, width]
  float* grad_base;            // [shares, size, width]: partial sums
  int rows_per_share;          // a multiple of the block size
  int rows;
  int width;
};
void run(const BlockConvolutionBackward& arguments, Stream stream);

}  // namespace blockdraft::kernels
