// The skinny GEMM. Each multiprocessor has one thread block, which takes tiles of columns in turn, and whose warps
// split the depth. Each warp streams its pieces of the weight through a queue of its own in shared memory. The queues
// fill while the kernels before this one still run, and stay full from one tile to the next.
//
// The weight is operand B of the tensor cores, and x is operand A. Each lane takes 16 adjacent bytes of the weight.
// That permutes the depth, but alike in both operands, so the sum has the same terms.
#include <type_traits>

#include <cuda_fp8.h>

#include "base/arithmetic.h"
#include "kernels/common/early_launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/quantise.h"
#include "kernels/gemm/skinny_gemm.h"

namespace blockdraft::kernels {
namespace {

constexpr int kGroup = 8;  // columns of operand B, and rows of half of operand A
constexpr int kTileGroups = 5;
constexpr int kQueuedSteps = 2;
constexpr int kChunks = 16;  // of 16 bytes, in each column of a piece
constexpr int kChunksPerLane = kChunks / 4;

template <class Weight>
constexpr int kChunkDepth = sizeof(Packed) / sizeof(Weight);
template <class Weight>
constexpr int kPieceDepth = kChunks * kChunkDepth<Weight>;

/// Shifting an FP8 code's bits into a bf16 makes it 2^120 times too small. x makes up for most of that, and the sum for
/// the rest.
constexpr float kFactorOnInputs = 0x1p80F;
constexpr float kFactorOnSums = 0x1p40F;

/// A stretch of one group of the weight's columns.
struct Piece {
  Packed chunks[kGroup][kChunks];

  /// Odd columns are swizzled, against bank conflicts.
  __device__ Packed& at(int column, int chunk) { return chunks[column][chunk ^ column % 2 * 4]; }
};

template <int kWarps>
struct Shared {
  Piece queues[kWarps][kQueuedSteps][kTileGroups];
  float shares[kWarps][kGroup][kTileGroups * kGroup];
};

/// The GEMM with its columns cut into tiles, which are as many for each block and about equally wide.
template <class Weight>
struct Tiled : SkinnyGemm {
  const Weight* values;  // `weight` or `codes`
  int tiles;
  int groups_per_tile;
  int wider_tiles;  // the first so many have one group more

  __device__ int first_column(int tile) const { return (tile * groups_per_tile + min(tile, wider_tiles)) * kGroup; }
  __device__ int end_column(int tile) const { return min(first_column(tile + 1), columns); }
};

/// What a warp multiplies at a time: one piece for each group of a tile. Steps after the last tile have no columns.
template <class Weight>
struct Step {
  int tile = blockIdx.x;
  int start = threadIdx.x / 32 * kPieceDepth<Weight>;

  __device__ Step next(int depth) const {
    const int further = start + blockDim.x / 32 * kPieceDepth<Weight>;
    return further < depth ? Step{tile, further} : Step{tile + static_cast<int>(gridDim.x)};
  }
};

/// Starts to copy one of a step's pieces. Past the tile's edges it holds zeros.
template <class Weight>
__device__ void fetch(Piece& piece, const Tiled<Weight>& a, const Step<Weight>& step, int group) {
  const int own = threadIdx.x % 32 / kChunks;
  const int first = a.first_column(step.tile) + own;
  const int offset = step.start + threadIdx.x % kChunks * kChunkDepth<Weight>;
  const int columns_left = offset < a.depth ? a.end_column(step.tile) - first : 0;
  const Weight* source = a.values + int64_t{first} * a.depth + offset;
  Packed* destination = &piece.at(own, threadIdx.x % kChunks);
#pragma unroll
  for (int further = 0; further < kGroup; further += 32 / kChunks) {
    const int column = group * kGroup + further;
    copy_once_async(destination + further * kChunks, source + int64_t{column} * a.depth, column < columns_left);
  }
}

/// What a lane needs for a step besides its pieces.
template <class Weight, int kHalves>
struct Inputs {
  static constexpr int kChunkVectors = kChunkDepth<Weight> / kVectorSize;
  static constexpr int kBlocks = kPieceDepth<Weight> / kScaleBlock;

  Packed x[kChunksPerLane][kChunkVectors][2] = {};  // of rows r and r + 8, and zero past its edges
  float block_scales[kBlocks][kTileGroups];

  __device__ Inputs(const Tiled<Weight>& a, const Step<Weight>& step) {
#pragma unroll
    for (int i = 0; i < kBlocks * kTileGroups; ++i) {
      const int column = a.first_column(step.tile) + i / kBlocks * kGroup;
      const int offset = step.start + i % kBlocks * kScaleBlock;
      const bool exists = std::is_same_v<Weight, Fp8> && a.scale_stride != 0 && column < a.columns && offset < a.depth;
      block_scales[i % kBlocks][i / kBlocks] =
          exists ? a.scales[column / kScaleBlock * a.scale_stride + offset / kScaleBlock] : 1;
    }
#pragma unroll
    for (int i = 0; i < kHalves * kChunksPerLane; ++i) {
      const int row = i % kHalves * kGroup + threadIdx.x % 32 / 4;
      const int offset = step.start + (i / kHalves * 4 + threadIdx.x % 4) * kChunkDepth<Weight>;
      if (row >= a.rows || offset >= a.depth) continue;
#pragma unroll
      for (int vector = 0; vector < kChunkVectors; ++vector) {
        x[i / kHalves][vector][i % kHalves] = load_packed(a.x + row * a.x_stride + offset + vector * kVectorSize);
      }
    }
  }
};

using Sums = float[kTileGroups][4];

/// Adds the products of one chunk of each group.
__device__ void multiply(Sums& sums, const Packed (&x)[1][2], const Packed (&weights)[kTileGroups]) {
  const auto& [upper, lower] = x[0];
#pragma unroll
  for (int group = 0; group < kTileGroups; ++group) {
    mma_bf16(sums[group], {upper.x, lower.x, upper.y, lower.y}, weights[group].x, weights[group].y);
    mma_bf16(sums[group], {upper.z, lower.z, upper.w, lower.w}, weights[group].z, weights[group].w);
  }
}

/// The same in FP8, where a chunk is twice as deep.
__device__ void multiply(Sums& sums, const Packed (&x)[2][2], const Packed (&codes)[kTileGroups]) {
  const auto word = [](const Packed& vector, int i) {
    return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
  };
  const auto as_bf16 = [](uint32_t widened) { return widened << 4 & 0x87f087f0U; };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t inputs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t bits = word(x[i / 2][j % 2], i % 2 * 2 + j / 2);
      const __nv_bfloat162 pair =
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(kFactorOnInputs));
      inputs[j] = reinterpret_cast<const uint32_t&>(pair);
    }
#pragma unroll
    for (int group = 0; group < kTileGroups; ++group) {
      const uint2 widened = widen_signed_bytes(word(codes[group], i));
      mma_bf16(sums[group], inputs, as_bf16(widened.x), as_bf16(widened.y));
    }
  }
}

template <class Weight, int kHalves>
__device__ void add_step(Sums& sums, const Inputs<Weight, kHalves>& inputs, Piece (&pieces)[kTileGroups]) {
  constexpr int kChunksPerBlock = kChunksPerLane / Inputs<Weight, kHalves>::kBlocks;
#pragma unroll
  for (int first = 0; first < kChunksPerLane; first += kChunksPerBlock) {
    Sums parts = {};
#pragma unroll
    for (int chunk = first; chunk < first + kChunksPerBlock; ++chunk) {
      Packed weights[kTileGroups];
#pragma unroll
      for (int group = 0; group < kTileGroups; ++group) {
        weights[group] = pieces[group].at(threadIdx.x % 32 / 4, 4 * chunk + threadIdx.x % 4);
      }
      multiply(parts, inputs.x[chunk], weights);
    }
#pragma unroll
    for (int i = 0; i < kTileGroups * 2 * kHalves; ++i) {
      const int group = i % kTileGroups;
      sums[group][i / kTileGroups] +=
          inputs.block_scales[first / kChunksPerBlock][group] * parts[group][i / kTileGroups];
    }
  }
}

/// Adds up the warps' sums for one half of the rows, and writes them.
template <class Weight, int kWarps>
__device__ void write_half(const Tiled<Weight>& a, int tile, const Sums& sums, int half, Shared<kWarps>& shared) {
  constexpr int kColumns = kTileGroups * kGroup;
  const int lane = threadIdx.x % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kTileGroups; ++i) {
    shared.shares[threadIdx.x / 32][lane / 4][i / 2 * kGroup + lane % 4 * 2 + i % 2] = sums[i / 2][2 * half + i % 2];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < kGroup * kColumns; i += kWarps * 32) {
    const int row = half * kGroup + i / kColumns;
    const int column = a.first_column(tile) + i % kColumns;
    if (row >= a.rows || column >= a.end_column(tile)) continue;
    float sum = 0;
    for (const auto& share : shared.shares) sum += share[i / kColumns][i % kColumns];
    if (std::is_same_v<Weight, Fp8>) sum = sum * kFactorOnSums * (a.scale_stride == 0 ? a.scales[column] : 1);
    if (a.bias != nullptr) sum += __bfloat162float(a.bias[column]);
    a.out[row * a.out_stride + column] = __float2bfloat16(sum);
  }
}

/// For up to 8 * kHalves rows.
template <class Weight, int kHalves, int kWarps>
__global__ void __launch_bounds__(kWarps * 32, 1) skinny_gemm_kernel(const Tiled<Weight> a) {
  auto& shared = shared_memory<Shared<kWarps>>();
  auto& queue = shared.queues[threadIdx.x / 32];
  if (!a.weight_is_frozen) await_earlier_kernels();
  Step<Weight> to_fetch;
#pragma unroll 1
  for (auto& pieces : queue) {
#pragma unroll
    for (int group = 0; group < kTileGroups; ++group) {
      wait_for_copies<1>();  // more at once would hold up the loads of the kernel that still runs
      fetch(pieces[group], a, to_fetch, group);
      commit_copies();
    }
    to_fetch = to_fetch.next(a.depth);
  }
  await_earlier_kernels();
  allow_next_kernel();

  Step<Weight> step;
  Inputs<Weight, kHalves> upcoming(a, step);
  for (int tile = step.tile, slot = 0; tile < a.tiles; tile = step.tile) {
    Sums sums = {};
    for (; step.tile == tile; slot = (slot + 1) % kQueuedSteps) {
      const Inputs<Weight, kHalves> inputs = upcoming;
      step = step.next(a.depth);
      upcoming = {a, step};
      wait_for_copies<kQueuedSteps - 1>();
      __syncwarp();
      add_step(sums, inputs, queue[slot]);
      __syncwarp();
#pragma unroll
      for (int group = 0; group < kTileGroups; ++group) fetch(queue[slot][group], a, to_fetch, group);
      commit_copies();
      to_fetch = to_fetch.next(a.depth);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) write_half(a, tile, sums, half, shared);
  }
  wait_for_copies();
}

/// The queues take over half of a multiprocessor's shared memory, so that no two blocks share one while others have
/// none.
template <int kWarps, class Weight>
void launch_skinny(const SkinnyGemm& a, const Weight* weight, Stream stream) {
  const int groups = ceil_div(a.columns, kGroup);
  const int blocks = min(a.multiprocessors, groups);
  if (blocks == 0) return;
  const int tiles = ceil_div(groups, blocks * kTileGroups) * blocks;
  launch_early(a.rows <= kGroup ? skinny_gemm_kernel<Weight, 1, kWarps> : skinny_gemm_kernel<Weight, 2, kWarps>, blocks,
               kWarps * 32, sizeof(Shared<kWarps>), stream,
               Tiled<Weight>{a, weight, tiles, groups / tiles, groups % tiles});
}

}  // namespace

void run(const SkinnyGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared<4>) <= kPortableSharedBytes);
  const auto launch_with = [&](const auto* weight) {
    arguments.ample_shared_memory ? launch_skinny<8>(arguments, weight, stream)
                                  : launch_skinny<4>(arguments, weight, stream);
  };
  arguments.codes != nullptr ? launch_with(arguments.codes) : launch_with(arguments.weight);
}

}  // namespace blockdraft::kernels
