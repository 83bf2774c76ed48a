// The grouped GEMM of a mixture of experts. A thread block multiplies up to 128 token-expert pairs of one expert by 128
// rows of its matrix. Those rows are two panels of 64, which if `gated` are gate rows and the matching up rows. A warp
// takes every other group of 16 pairs, and 16 rows of each panel. Where the outputs end after a first panel, the second
// repeats it and is not written.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/common/activation.cuh"
#include "kernels/common/square.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/quantise.h"
#include "kernels/moe/batches.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 128;  // of both tiles
constexpr int kPanel = kRows / 2;
constexpr int kDepth = 64;
constexpr int kStages = 3;
constexpr int kWarpSquares = kRows / kSquare / 2;

// A thread fetches one vector of kPasses rows of each tile.
constexpr int kRowLanes = kDepth / kVectorSize;
constexpr int kPasses = kRows * kRowLanes / kThreads;
__device__ int fetched_row(int pass) { return pass * (kRows / kPasses) + threadIdx.x / kRowLanes; }
__device__ int fetched_column() { return threadIdx.x % kRowLanes * kVectorSize; }

using Slab = Tile<kRows, kDepth>;

struct Shared {
  Slab x[kStages];
  Slab weights[kStages];
};

// Weights are loaded in two calls, `start` and `finish`, between which the thread block multiplies an earlier tile.

struct DenseWeights {
  __device__ void start(const ExpertGemm& args, Slab& slab, int pass, int64_t row, int column) {
    copy_async(slab.at(fetched_row(pass), fetched_column()), args.matrices.values + row * args.inputs + column);
  }
  __device__ void finish(const ExpertGemm& /*args*/, Slab& /*slab*/) {}
};

struct Fp8Weights {
  uint2 codes[kPasses];
  float scales[kPasses];

  __device__ void start(const ExpertGemm& args, Slab& /*slab*/, int pass, int64_t row, int column) {
    const ExpertMatrices& matrices = args.matrices;
    codes[pass] = *reinterpret_cast<const uint2*>(matrices.codes + row * args.inputs + column);
    const int group = matrices.in_blocks ? row / kScaleBlock : row;
    scales[pass] = matrices.scales[group * matrices.scale_stride + (matrices.in_blocks ? column / kScaleBlock : 0)];
  }

  __device__ void finish(const ExpertGemm& /*args*/, Slab& slab) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Floats values;
#pragma unroll
      for (int j = 0; j < kVectorSize; j += 2) {
        const uint16_t two = (j < 4 ? codes[pass].x : codes[pass].y) >> j % 4 * 8;
        const float2 decoded = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
        values[j] = decoded.x * scales[pass];
        values[j + 1] = decoded.y * scales[pass];
      }
      store(slab.at(fetched_row(pass), fetched_column()), values);
    }
  }
};

struct FourBitWeights {
  uint32_t codes[kPasses];
  uint32_t scales[kPasses];  // as they are stored, so that nothing waits for them before `finish`
  float row_scales[kPasses];
  uint8_t zeros[kPasses];

  __device__ void start(const ExpertGemm& args, Slab& /*slab*/, int pass, int64_t row, int column) {
    const FourBitMatrices& matrices = args.matrices.packed;
    const int64_t group = row * (args.inputs / matrices.group) + column / matrices.group;
    codes[pass] = *reinterpret_cast<const uint32_t*>(matrices.codes + (row * args.inputs + column) / 2);
    if (matrices.scale_type == FourBitMatrices::kFp32) {
      scales[pass] = static_cast<const uint32_t*>(matrices.scales)[group];
    } else if (matrices.scale_type >= FourBitMatrices::kFp16) {
      scales[pass] = static_cast<const uint16_t*>(matrices.scales)[group];
    } else {
      scales[pass] = static_cast<const uint8_t*>(matrices.scales)[group];
    }
    row_scales[pass] = matrices.row_scales[row];
    zeros[pass] = matrices.zeros ? matrices.zeros[group] : 0;
  }

  __device__ static float from_fp16(uint32_t bits) { return __half2float(__half_raw{static_cast<uint16_t>(bits)}); }

  __device__ static float scale_of(uint32_t bits, FourBitMatrices::ScaleType type) {
    if (type == FourBitMatrices::kFp8) return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3));
    if (type == FourBitMatrices::kFp16) return from_fp16(bits);
    return __uint_as_float(bits << (type == FourBitMatrices::kPowerOfTwo ? 23
                                    : type == FourBitMatrices::kBf16     ? 16
                                                                         : 0));
  }

  __device__ void finish(const ExpertGemm& args, Slab& slab) {
    const FourBitMatrices& matrices = args.matrices.packed;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float scale = scale_of(scales[pass], matrices.scale_type) * row_scales[pass];
      const auto code = [&](int j) { return codes[pass] >> 4 * j & 15; };
      // A code in the last bits of 2^23 is added to it, which spares a conversion.
      const auto integer = [&](int j) {
        return (__uint_as_float(0x4b000000 | code(j)) - (0x1p23F + zeros[pass])) * scale;
      };
      // The bits of an e2m1 float, in their places in an fp16, stand for 2^-14 of it.
      const auto e2m1 = [&](int j) { return from_fp16((code(j) & 8) << 12 | (code(j) & 7) << 9) * (0x1p14F * scale); };
      store(slab.at(fetched_row(pass), fetched_column()), matrices.zeros ? each(integer) : each(e2m1));
    }
  }
};

template <class Weights>
__global__ void __launch_bounds__(kThreads, 2) expert_gemm(const __grid_constant__ ExpertGemm args) {
  Shared& shared = shared_memory<Shared>();
  const Batch batch = Batches<kRows>().find(args.pairs, blockIdx.y);
  if (batch.count == 0) return;
  const int first_output = blockIdx.x * (args.gated ? kPanel : kRows);
  const int first_weight = batch.expert * args.outputs * (args.gated ? 2 : 1) + first_output;
  const int panel_distance = args.gated ? args.outputs : min(kPanel, args.outputs - first_output - kPanel);

  int sources[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    sources[pass] = batch.pairs[min(fetched_row(pass), batch.count - 1)] / (args.gated ? args.pairs.chosen : 1);
  }
  Weights weights;
  const int steps = args.inputs / kDepth;
  const auto start = [&](int step) {
    const int column = step * kDepth + fetched_column();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = fetched_row(pass);
      copy_async(shared.x[step % kStages].at(row, fetched_column()),
                 args.x + static_cast<int64_t>(sources[pass]) * args.inputs + column, row < batch.count);
      weights.start(args, shared.weights[step % kStages], pass,
                    first_weight + row / kPanel * panel_distance + row % kPanel, column);
    }
  };

  const int warp_column = threadIdx.x / 32 % 4 * kSquare;
  const auto warp_row = [](int i) { return static_cast<int>(2 * i + threadIdx.x / 128) * kSquare; };
  Square sums[kWarpSquares][2];
  const auto multiply_slabs = [&](const Slab& x, const Slab& matrix) {
#pragma unroll
    for (int k = 0; k < kDepth; k += kSquare) {
      uint32_t b[2][4];
      matrix.load_b_transposed(b[0], warp_column, k);
      matrix.load_b_transposed(b[1], kPanel + warp_column, k);
#pragma unroll
      for (int i = 0; i < kWarpSquares; ++i) {
        if (warp_row(i) >= batch.count) continue;
        uint32_t a[4];
        x.load_a(a, warp_row(i), k);
#pragma unroll
        for (int n = 0; n < 4; ++n)
          mma_bf16(sums[i][n / 2].values[n % 2], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  };

#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    const int ahead = step + kStages - 1;
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (ahead < steps) start(ahead);
    commit_copies();
    if (step >= 0) multiply_slabs(shared.x[step % kStages], shared.weights[step % kStages]);
    if (ahead < steps) weights.finish(args, shared.weights[ahead % kStages]);
  }

#pragma unroll
  for (int i = 0; i < kWarpSquares; ++i) {
    const auto write = [&](const Square& square, int first_column) {
      const auto address = [&](int row, int column) {
        const int64_t pair = batch.pairs[min(warp_row(i) + row, batch.count - 1)];
        return args.out + pair * args.outputs + first_column + column;
      };
      store_square(Operand<kSquare>(square).squares[0], address, 0, batch.count - warp_row(i));
    };
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& first = sums[i][0].values[e / 4][e % 4];
      float& second = sums[i][1].values[e / 4][e % 4];
      if (args.bias) {
        const Bf16* bias = args.bias + first_weight + warp_column + Square::column(e / 4, e % 4);
        first += __bfloat162float(bias[0]);
        second += __bfloat162float(bias[panel_distance]);
      }
      if (args.gated) second = fast_glu(args.activation, first, second);
    }
    if (args.gated) {
      write(sums[i][1], first_output + warp_column);
    } else {
      write(sums[i][0], first_output + warp_column);
      if (panel_distance > 0) write(sums[i][1], first_output + kPanel + warp_column);
    }
  }
}

}  // namespace

void run(const ExpertGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  const int total_pairs = arguments.pairs.tokens * arguments.pairs.chosen;
  const int most_batches = total_pairs / kRows + min(total_pairs, arguments.pairs.experts);
  const int outputs = arguments.gated ? kPanel : kRows;  // of a thread block
  const dim3 grid((arguments.outputs + outputs - 1) / outputs, most_batches);
  const ExpertMatrices& matrices = arguments.matrices;
  const auto quantised = matrices.codes ? expert_gemm<Fp8Weights> : expert_gemm<FourBitWeights>;
  launch(matrices.values ? expert_gemm<DenseWeights> : quantised, grid, kThreads, sizeof(Shared), stream, arguments);
}

}  // namespace blockdraft::kernels
