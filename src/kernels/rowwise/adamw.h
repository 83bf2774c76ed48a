// The arguments of the optimizer's kernels: the gradient's sum of squares, and the AdamW update.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

struct SquaredNorm {
  const float* values;
  float* partials;  // [blocks]: each block's share
  int64_t blocks;
  int64_t size;
};
void run(const SquaredNorm& arguments, Stream stream);

struct AdamW {
  const float* gradient;  // this and the next four are [size]
  float* master;
  float* mean;
  float* variance;
  Bf16* weights;
  const float* scale;  // of the gradient; 0 skips the step
  const float* step;
  double learning_rate;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  int64_t size;
};
void run(const AdamW& arguments, Stream stream);

}  // namespace blockdraft::kernels
