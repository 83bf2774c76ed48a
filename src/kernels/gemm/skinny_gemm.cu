// The skinny GEMM. A thread block computes a few columns, and its warps split the depth. Weights go from global memory
// straight into operand A of the tensor cores, and x into operand B. Each lane loads 16 adjacent bytes; that permutes
// the depth, but alike in both operands, so the sum has the same terms.
#include <type_traits>

#include <cuda_fp8.h>

#include "base/arithmetic.h"
#include "kernels/common/ptx.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/quantise.h"
#include "kernels/gemm/skinny_gemm.h"

namespace blockdraft::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 2;  // steps that a warp has in flight

/// Bytes 1 and 3 of `codes` as a pair of bf16. Shifts put their bits in place, and multiplying by 2^120 corrects the
/// exponent's bias.
__device__ uint32_t dequantise_odd_codes(uint32_t codes) {
  const uint32_t bits = (codes & 0x80008000U) | (codes >> 4 & 0x07f007f0U);
  const __nv_bfloat162 pair = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p120F));
  return reinterpret_cast<const uint32_t&>(pair);
}

/// One step for 16 columns and 8 rows. `upper` and `lower` are of columns r and r + 8.
__device__ void multiply_step(float (&sum)[4], Packed upper, Packed lower, const Packed (&x)[1]) {
  mma_bf16(sum, {upper.x, lower.x, upper.y, lower.y}, x[0].x, x[0].y);
  mma_bf16(sum, {upper.z, lower.z, upper.w, lower.w}, x[0].z, x[0].w);
}

/// The same in FP8, where a step is twice as deep.
__device__ void multiply_step(float (&sum)[4], Packed upper, Packed lower, const Packed (&x)[2]) {
  const auto multiply_four = [&](uint32_t high, uint32_t low, uint32_t x01, uint32_t x23) {
    mma_bf16(sum,
             {dequantise_odd_codes(high << 8), dequantise_odd_codes(low << 8), dequantise_odd_codes(high),
              dequantise_odd_codes(low)},
             (x01 & 0xffffU) | x23 << 16, x01 >> 16 | (x23 & 0xffff0000U));
  };
  multiply_four(upper.x, lower.x, x[0].x, x[0].y);
  multiply_four(upper.y, lower.y, x[0].z, x[0].w);
  multiply_four(upper.z, lower.z, x[1].x, x[1].y);
  multiply_four(upper.w, lower.w, x[1].z, x[1].w);
}

/// For 8 * kTiles rows and 16 * kTiles columns: more rows need more columns, or reading x would outweigh the weight.
template <class Weight, int kTiles>
__global__ void __launch_bounds__(kWarps * 32, kTiles == 1 ? 3 : 2)
    skinny_gemm_kernel(SkinnyGemm a, const Weight* weight) {
  constexpr bool kQuantised = std::is_same_v<Weight, Fp8>;
  constexpr int kLaneDepth = sizeof(Packed) / sizeof(Weight);
  constexpr int kStep = 4 * kLaneDepth;
  constexpr int kWarpDepth = kBatch * kStep;
  static_assert(kScaleBlock % kWarpDepth == 0);
  constexpr int kVectors = kLaneDepth / kVectorSize;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int depth = a.depth;
  const int64_t first_column = blockIdx.x * 16 * kTiles;
  const float* block_scales = a.scale_stride != 0 ? a.scales + first_column / kScaleBlock * a.scale_stride : nullptr;

  // Lanes past an edge repeat the last row or column, and their results are dropped.
  const Weight* weight_rows[2 * kTiles];
  const Bf16* x_rows[kTiles];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    weight_rows[i] = weight + min(first_column + 8 * i + lane / 4, a.columns - 1) * depth + lane % 4 * kLaneDepth;
    x_rows[i / 2] = a.x + min(int64_t{i / 2 * 8 + lane / 4}, a.rows - 1) * a.x_stride + lane % 4 * kLaneDepth;
  }

  float sums[kTiles][kTiles][4] = {};
  for (int first = warp * kWarpDepth; first < depth; first += kWarps * kWarpDepth) {
    Packed weights[kBatch][2 * kTiles];
    Packed x[kBatch][kTiles][kVectors];
    const float block_scale = kQuantised && block_scales != nullptr ? block_scales[first / kScaleBlock] : 1;
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const int start = min(first + step * kStep, depth - kStep);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i)
        weights[step][i] = __ldcs(reinterpret_cast<const Packed*>(weight_rows[i] + start));
#pragma unroll
      for (int i = 0; i < kTiles * kVectors; ++i) {
        x[step][i / kVectors][i % kVectors] = load_packed(x_rows[i / kVectors] + start + i % kVectors * kVectorSize);
      }
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const float scale = first + step * kStep < depth ? block_scale : 0;  // a branch would hold back the loads
#pragma unroll
      for (int i = 0; i < kTiles * kTiles; ++i) {
        const int across = i / kTiles;
        const int down = i % kTiles;
        float part[4] = {};
        multiply_step(part, weights[step][2 * across], weights[step][2 * across + 1], x[step][down]);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[across][down][j] += scale * part[j];
      }
    }
  }

  __shared__ float shares[kWarps][8 * kTiles][16 * kTiles];
#pragma unroll
  for (int i = 0; i < kTiles * kTiles * 4; ++i) {
    const int across = i / 4 / kTiles;
    const int down = i / 4 % kTiles;
    shares[warp][8 * down + lane % 4 * 2 + i % 2][16 * across + lane / 4 + i % 4 / 2 * 8] = sums[across][down][i % 4];
  }
  __syncthreads();
  const int offset = threadIdx.x % (16 * kTiles);
  const int64_t column = first_column + offset;
  if (column >= a.columns) return;
  for (int row = threadIdx.x / (16 * kTiles); row < a.rows; row += kWarps * 2 / kTiles) {
    float sum = 0;
    for (const auto& share : shares) sum += share[row][offset];
    if (kQuantised && block_scales == nullptr) sum *= a.scales[column];
    if (a.bias != nullptr) sum += __bfloat162float(a.bias[column]);
    a.out[row * a.out_stride + column] = __float2bfloat16(sum);
  }
}

}  // namespace

void run(const SkinnyGemm& arguments, Stream stream) {
  const auto launch_with = [&]<class Weight>(const Weight* weight) {
    const int tiles = arguments.rows <= 8 ? 1 : 2;
    launch(tiles == 1 ? skinny_gemm_kernel<Weight, 1> : skinny_gemm_kernel<Weight, 2>,
           ceil_div(arguments.columns, 16 * tiles), kWarps * 32, 0, stream, arguments, weight);
  };
  arguments.codes != nullptr ? launch_with(arguments.codes) : launch_with(arguments.weight);
}

}  // namespace blockdraft::kernels
