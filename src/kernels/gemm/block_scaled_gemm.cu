// The block-scaled FP8 GEMM. A thread block computes 128 x 128 outputs, and a warp 64 x 32 of them. Each step covers
// 128 of the depth, which share their scales: its terms are summed apart, then scaled and added to the total. Two FP8
// codes take the room of one bf16, so the tiles and loads of bf16 serve.
#include "kernels/common/square.cuh"
#include "kernels/gemm/block_scaled_gemm.h"
#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = kScaleBlock;
constexpr int kPairs = kScaleBlock / 2;
constexpr int kStages = 3;
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;
constexpr int kBandTiles = 8;  // thread blocks go down bands of this many tiles, to keep both operands in L2

struct Stage {
  Tile<kSide, kPairs> x;
  Tile<kSide, kPairs> weight;
  float x_scales[kSide];
  alignas(128) float weight_scale;
};
using Shared = Stage[kStages];

__device__ void fetch(const BlockScaledGemm& args, int first_row, int first_column, int step, Stage& stage) {
  const auto pairs = [&](const Fp8* matrix, int64_t row) {
    return reinterpret_cast<const Bf16*>(matrix) + row * (args.depth / 2) + step * kPairs;
  };
  stage.x.fetch<kThreads>(pairs(args.x, first_row), args.depth / 2, args.rows - first_row);
  stage.weight.fetch<kThreads>(pairs(args.weight, first_column), args.depth / 2, args.columns - first_column);
  if (const int row = first_row + threadIdx.x; threadIdx.x < kSide) {
    copy_word_async(&stage.x_scales[threadIdx.x], args.x_scales + step * args.x_scale_stride + row, row < args.rows);
  } else if (threadIdx.x == kSide) {
    copy_word_async(&stage.weight_scale, args.weight_scales + first_column / kSide * args.weight_scale_stride + step);
  }
}

__device__ void add_step(Square (&sums)[kWarpRows / kSquare][2], const Stage& stage, int warp_row, int warp_column) {
  uint32_t b[kPairs / kSquare][2][4];
#pragma unroll
  for (int k = 0; k < kPairs / kSquare; ++k) {
    stage.weight.load_b_transposed(b[k][0], warp_column, k * kSquare);
    stage.weight.load_b_transposed(b[k][1], warp_column + kSquare, k * kSquare);
  }
#pragma unroll
  for (int i = 0; i < kWarpRows / kSquare; ++i) {
    const Operand<kPairs> a(stage.x, warp_row + i * kSquare);
    Accumulator<kWarpColumns> part;
#pragma unroll
    for (int k = 0; k < kPairs / kSquare; ++k) {
#pragma unroll
      for (int n = 0; n < 4; ++n)
        mma_fp8(part.values[n], a.squares[k], b[k][n / 2][n % 2 * 2], b[k][n / 2][n % 2 * 2 + 1]);
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float scale = stage.x_scales[warp_row + i * kSquare + Square::row(e)] * stage.weight_scale;
#pragma unroll
      for (int n = 0; n < 4; ++n) sums[i][n / 2].values[n % 2][e] += scale * part.values[n][e];
    }
  }
}

__global__ void __launch_bounds__(kThreads) block_scaled_gemm(const __grid_constant__ BlockScaledGemm args) {
  Shared& stages = shared_memory<Shared>();
  const int first_row = (blockIdx.z * gridDim.x + blockIdx.x) * kSide;
  const int first_column = blockIdx.y * kSide;
  if (first_row >= args.rows) return;
  const int warp_row = threadIdx.x / 128 * kWarpRows;
  const int warp_column = threadIdx.x / 32 % 4 * kWarpColumns;

  Square sums[kWarpRows / kSquare][2];
  const int steps = args.depth / kScaleBlock;
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps)
      fetch(args, first_row, first_column, ahead, stages[ahead % kStages]);
    commit_copies();
    if (step >= 0) add_step(sums, stages[step % kStages], warp_row, warp_column);
  }

#pragma unroll
  for (int i = 0; i < kWarpRows / kSquare; ++i) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int top = first_row + warp_row + i * kSquare;
      const int left = first_column + warp_column + j * kSquare;
      store_square(
          Operand<kSquare>(sums[i][j]).squares[0],
          [&](int row, int column) { return args.out + (top + row) * args.out_stride + left + column; }, 0,
          left < args.columns ? args.rows - top : 0);
    }
  }
}

}  // namespace

void run(const BlockScaledGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  const auto tiles = [](int size, int side) { return (size + side - 1) / side; };
  const dim3 grid(min(tiles(arguments.rows, kSide), kBandTiles), tiles(arguments.columns, kSide),
                  tiles(arguments.rows, kSide * kBandTiles));
  launch(block_scaled_gemm, grid, kThreads, sizeof(Shared), stream, arguments);
}

}  // namespace blockdraft::kernels
