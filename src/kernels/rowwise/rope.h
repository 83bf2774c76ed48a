// Per-head RMSNorm with rotary position embedding. Head sizes and strides are multiples of 8.
#pragma once

#include "kernels/rowwise/norm.h"

namespace blockdraft::kernels {

constexpr int64_t kMaxRopeHeadSize = 512;

struct RopeInputs {
  const Bf16* heads;  // [tokens, count, size]
  int64_t token_stride;
  int64_t head_stride;
  Gain gain;              // no weight, no norm
  const float* rotation;  // [tokens, rotated]
  int64_t tokens;
  int64_t count;
  int64_t size;
  int64_t rotated;
};

struct NormRope {
  RopeInputs in;
  Bf16* out;  // contiguous
};
void run(const NormRope& arguments, Stream stream);

struct NormRopeBackward {
  RopeInputs in;
  const Bf16* grad_out;  // contiguous; null if it is given in fp32
  const float* fp32_grad_out;
  Bf16* grad_heads;
  int64_t grad_token_stride;
  float* grad_gain;  // [blocks, size]: each block's share
  int64_t blocks;
};
void run(const NormRopeBackward& arguments, Stream stream);

}  // namespace blockdraft::kernels
