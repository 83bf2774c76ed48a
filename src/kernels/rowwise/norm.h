// Residual add with RMSNorm. Widths are multiples of 8.
#pragma once

#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

constexpr int64_t kMaxNormWidth = 8192;

struct Gain {
  const Bf16* weight;
  float eps;
  bool plus_one;
};

struct AddRmsNorm {
  const Bf16* x;       // [rows, width]
  const Bf16* update;  // optional
  Gain gain;
  Bf16* sum;  // written if there is an update
  Bf16* out;  // optional, as is the next
  QuantisedRows quantised;
  int64_t rows;
  int64_t width;
};
void run(const AddRmsNorm& arguments, Stream stream);

struct AddRmsNormBackward {
  const Bf16* grad_out;  // [rows, width]
  const Bf16* grad_sum;  // optional
  const Bf16* sum;
  Gain gain;
  Bf16* grad_x;
  float* grad_gain;  // [blocks, width]: each block's share
  int64_t blocks;
  int64_t rows;
  int64_t width;
};
void run(const AddRmsNormBackward& arguments, Stream stream);

}  // namespace blockdraft::kernels
