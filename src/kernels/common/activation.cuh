// Activation functions, from the GPU's approximate exp2 and reciprocal.
#pragma once

#include "kernels/common/ptx.cuh"

namespace blockdraft::kernels {

__device__ inline float fast_exp(float x) { return fast_exp2(x * 1.44269504F); }
__device__ inline float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
__device__ inline float fast_silu(float x) { return x * fast_sigmoid(x); }

}  // namespace blockdraft::kernels
