// A thread block multiplies 128 rows of x by 128 gate rows and the matching up rows, so each thread holds both sums of
// its outputs. The blocks of a cluster take neighbouring rows of x and the same weights, of which each fetches a part
// for all. There is a block for each multiprocessor, which takes tiles in turn. Two warpgroups multiply, and one thread
// of a third fetches, running ahead into the next tile.
#include <algorithm>

#include "base/arithmetic.h"
#include "kernels/common/activation.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/gated_gemm.h"
#include "kernels/hopper/cluster.cuh"
#include "kernels/hopper/wide_mma.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kMultiplyingWarps = 8;
constexpr int kThreads = 3 * 128;
constexpr int kStages = 4;
constexpr int kSide = kGatedTileSide;
constexpr int kStepDepth = WideMma::kDepth;
constexpr int kStepBytes = kStepDepth * sizeof(Bf16);
constexpr int kClusterRows = kClusterBlocks * kSide;
constexpr int kBandBytes = 20 << 20;  // of x; less than half of the L2 cache

static_assert(kClusterBlocks <= 2 && kGatedClusterBlocks % kClusterBlocks == 0);  // a block fetches gate or up rows

using Sums = WideMma::Sums;

struct Stage {
  Tile<kSide, kStepDepth> x;
  Tile<2 * kSide, kStepDepth> weights;  // gate rows first
};

struct Shared {
  Stage stages[kStages];
  Tile<16, 64> results[kMultiplyingWarps];  // apart, so that no warp waits for another
  PhaseBarrier full[kStages];
  PhaseBarrier empty[kStages];  // in every block of the cluster
};

struct Corner {
  int row;
  int column;
};

/// Calls `work` with the corner of each of this block's tiles. A band of rows meets all the weights before the next
/// band starts, so that it stays in the L2 cache.
template <class Work>
__device__ __forceinline__ void for_each_tile(const GatedGemm& args, Work work) {
  const int down = (args.rows + kClusterRows - 1) / kClusterRows;
  const int across = (args.width + kSide - 1) / kSide;
  const int band = max(1, kBandBytes / kClusterRows / static_cast<int>(args.depth * sizeof(Bf16)));
  for (int tile = blockIdx.x / kClusterBlocks; tile < down * across; tile += gridDim.x / kClusterBlocks) {
    const int top = tile / (band * across) * band;
    const int height = min(band, down - top);
    const int in_band = tile - top * across;
    const int rank = blockIdx.x % kClusterBlocks;
    work(Corner{(top + in_band % height) * kClusterRows + rank * kSide, in_band / height * kSide});
  }
}

/// The last step may be partly zeros.
__device__ int steps_of(const GatedGemm& args) { return (args.depth + kStepDepth - 1) / kStepDepth; }

__device__ inline void fetch_tiles(const GatedGemm& args, const BoxMap& x, const BoxMap& weight, Shared& shared) {
  const uint64_t policy = cache_policy(/*evict_first=*/false);
  unsigned started = 0;
  for_each_tile(args, [&](Corner corner) {
    for (int step = 0; step < steps_of(args); ++step, ++started) {
      Stage& stage = shared.stages[started % kStages];
      PhaseBarrier& full = shared.full[started % kStages];
      shared.empty[started % kStages].await(started / kStages - 1);
      full.arrive_expecting(sizeof(Stage));
      for (int half = blockIdx.x % kClusterBlocks; half < 2; half += kClusterBlocks) {
        multicast_box_async(stage.weights.at(half * kSide, 0), weight, half * args.width + corner.column,
                            step * kStepBytes, full);
      }
      copy_box_async(&stage.x, x, corner.row, step * kStepBytes, full, policy);
    }
  });
}

/// The sums are rounded to bf16 before the activation, as a GEMM that wrote them would round them. The results pass
/// through shared memory, to be written as whole vectors.
template <Glu kKind>
__device__ void write_results(const GatedGemm& args, Corner corner, const Sums& sums, Tile<16, 64>& results) {
  const auto activated = [&](int i, int j) {
    const float2 rounded = __bfloat1622float2(__floats2bfloat162_rn(sums.values[i][j], sums.values[kSide / 8 + i][j]));
    return fast_glu(kKind, rounded.x, rounded.y);
  };
#pragma unroll
  for (int first = 0; first < kSide; first += 64) {
#pragma unroll
    for (int e = 0; e < 32; e += 2) {
      const int i = first / 8 + e / 4;
      *reinterpret_cast<uint32_t*>(results.at(Sums::row(e % 4), Sums::column(e / 4, e % 4))) =
          pack_bf16(activated(i, e % 4), activated(i, e % 4 + 1));
    }
    __syncwarp();
    const int column = lane_index() % 8 * kVectorSize;
#pragma unroll
    for (int top = 0; top < 16; top += 4) {
      const int row = top + lane_index() / 8;
      const Corner at{corner.row + first_row_of_warp() + row, corner.column + first + column};
      if (at.row >= args.rows || at.column >= args.width) continue;
      store(args.out + int64_t{at.row} * args.width + at.column, load_packed(results.at(row, column)));
    }
    __syncwarp();
  }
}

template <class Mma, Glu kKind>
__device__ void multiply_tiles(const GatedGemm& args, Shared& shared) {
  const auto release = [&](unsigned step) {
    __syncwarp();
    if (lane_index() < kClusterBlocks) arrive_in_block(shared.empty[step % kStages], lane_index());
  };
  unsigned done = 0;
  for_each_tile(args, [&](Corner corner) {
    Sums sums;
#pragma unroll 1
    for (int step = 0; step < steps_of(args); ++step, ++done) {
      const Stage& stage = shared.stages[done % kStages];
      shared.full[done % kStages].await(done / kStages);
      Mma::add_transposed(sums, stage.x, stage.weights);
      Mma::template wait<1>();
      if (step > 0) release(done - 1);
    }
    Mma::template wait<0>(sums);
    release(done - 1);
    write_results<kKind>(args, corner, sums, shared.results[threadIdx.x / 32]);
  });
}

template <class Mma, Glu kKind>
__global__ void __launch_bounds__(kThreads, 1)
    gated_gemm(const __grid_constant__ GatedGemm args, const __grid_constant__ BoxMap x,
               const __grid_constant__ BoxMap weight) {
  if constexpr (Mma::kAvailable) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      for (PhaseBarrier& barrier : shared.full) barrier.set_up(1);
      for (PhaseBarrier& barrier : shared.empty) barrier.set_up(kClusterBlocks * kMultiplyingWarps);
      publish_barriers();
    }
    sync_cluster();
    if (warpgroup_index() == 2) {
      give_up_registers<40>();
      if (threadIdx.x % 128 == 0) fetch_tiles(args, x, weight, shared);
      __syncwarp();
    } else {
      take_registers<232>();
      multiply_tiles<Mma, kKind>(args, shared);
    }
    sync_cluster();  // no block may end while another still signals it
  }
}

template <Glu kKind>
void launch_for(const GatedGemm& args, Stream stream) {
  const int64_t tiles = ceil_div(args.rows, kClusterRows) * ceil_div(args.width, kSide);
  const int64_t clusters = std::min<int64_t>(tiles, args.multiprocessors / kClusterBlocks);
  const int64_t row_bytes = args.depth * sizeof(Bf16);
  launch_clusters(gated_gemm<WideMma, kKind>, clusters, kThreads, sizeof(Shared), stream, args,
                  map_boxes(args.x, args.rows, row_bytes, kSide),
                  map_boxes(args.weight, 2 * args.width, row_bytes, kSide));
}

}  // namespace

void run(const GatedGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  if (arguments.kind == Glu::kSwiGlu) return launch_for<Glu::kSwiGlu>(arguments, stream);
  if (arguments.kind == Glu::kGeGlu) return launch_for<Glu::kGeGlu>(arguments, stream);
  launch_for<Glu::kClampedSwiGlu>(arguments, stream);
}

}  // namespace blockdraft::kernels
