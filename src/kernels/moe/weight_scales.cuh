// How Hopper's grouped GEMM applies the scales of each format of weights. A warpgroup holds the sums of two panels of
// 64 weight rows, and makes one of these objects for each task. Each has:
//
//   Element           the type of the weights and of x
//   before_step<N>    prepares the sums of N pairs for the next 128 bytes of the depth
//   of_row            the factor for the finished sums of this thread's upper or lower row of a panel
#pragma once

#include <cuda_fp8.h>

#include "kernels/gemm/quantise.h"
#include "kernels/hopper/ragged_mma.cuh"
#include "kernels/moe/experts.h"

namespace blockdraft::kernels {

using PanelSums = RaggedMma::Sums[2];

/// Where a warpgroup's two panels start among all experts' rows.
struct PanelRows {
  int first[2];

  __device__ int of_thread(int panel, int half) const {
    return first[panel] + threadIdx.x / 32 % 4 * 16 + RaggedMma::Sums::row(2 * half);
  }
};

struct NoScales {
  using Element = Bf16;

  __device__ NoScales(const ExpertMatrices& /*matrices*/, const PanelRows& /*rows*/) {}

  template <int N>
  __device__ void before_step(PanelSums& /*sums*/, bool /*last*/) {}

  __device__ float of_row(int /*panel*/, int /*half*/) const { return 1; }
};

class RowScales {
 public:
  using Element = Fp8;

  __device__ RowScales(const ExpertMatrices& matrices, const PanelRows& rows) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales_[i / 2][i % 2] = matrices.scales[rows.of_thread(i / 2, i % 2) * matrices.scale_stride];
    }
  }

  template <int N>
  __device__ void before_step(PanelSums& /*sums*/, bool /*last*/) {}

  __device__ float of_row(int panel, int half) const { return scales_[panel][half]; }

 private:
  float scales_[2][2];
};

/// A step is one block deep. There are no registers for a second set of sums, so the sums are kept in units of the
/// current block's scale, and converted before each step.
class BlockScales {
 public:
  using Element = Fp8;

  __device__ BlockScales(const ExpertMatrices& matrices, const PanelRows& rows) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      scales_[panel] = matrices.scales + rows.first[panel] / kScaleBlock * matrices.scale_stride;
      next_[panel] = *scales_[panel];
    }
  }

  template <int N>
  __device__ void before_step(PanelSums& sums, bool last) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      floors_[panel] = fmaxf(floors_[panel], fabsf(next_[panel]) * kNegligible);
      const float unit = fabsf(next_[panel]) < floors_[panel] ? floors_[panel] : next_[panel];
      const float ratio = units_[panel] * fast_reciprocal(unit);
      units_[panel] = unit;
      if (!last) next_[panel] = *++scales_[panel];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sums[panel].values[i / 4][i % 4] *= ratio;
    }
  }

  __device__ float of_row(int panel, int /*half*/) const { return units_[panel]; }

 private:
  /// A scale is raised to this share of the largest before it, so that a block of zeros cannot overflow the sums.
  static constexpr float kNegligible = 0x1p-40F;

  const float* scales_[2];
  float next_[2];
  float units_[2] = {};
  float floors_[2] = {kSmallestPeak, kSmallestPeak};
};

}  // namespace blockdraft::kernels
