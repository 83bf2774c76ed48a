// A thread block multiplies 128 rows of x by 128 gate rows and the matching up rows, so each thread holds both sums of
// its outputs. The blocks of a cluster take neighbouring rows of x and the same weights, of which each fetches a part
// for all. There is a block for each multiprocessor, which takes tiles in turn. Two warpgroups multiply, and one thread
// of a third fetches, running ahead into the next tile.
#include <algorithm>

#include <cuda_fp8.h>

#include "base/arithmetic.h"
#include "kernels/common/activation.cuh"
#include "kernels/common/cluster.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/common/wide_mma.cuh"
#include "kernels/gemm/gated_gemm.h"

namespace blockdraft::kernels {
namespace {

constexpr int kMultiplyingWarps = 8;
constexpr int kThreads = 3 * 128;
constexpr int kStages = 4;
constexpr int kSide = kGatedTileSide;
constexpr int kStepBytes = 128;  // of each row of both operands
constexpr int kClusterRows = kClusterBlocks * kSide;
constexpr int kBandBytes = 20 << 20;  // of x; less than half of the L2 cache

static_assert(kClusterBlocks <= 2 && kGatedClusterBlocks % kClusterBlocks == 0);  // a block fetches gate or up rows

using Sums = WideMma::Sums;

/// Two FP8 codes take the room of one bf16, so the tiles of bf16 serve both.
struct Stage {
  Tile<kSide, 64> x;
  Tile<2 * kSide, 64> weights;  // gate rows first
};

/// Each multiplying warp has its own, so that none waits for another.
struct WarpScratch {
  Tile<16, 64> results;
  alignas(16) float weight_scales[2][kSide];
};

struct Shared {
  Stage stages[kStages];
  WarpScratch of_warp[kMultiplyingWarps];
  PhaseBarrier full[kStages];
  PhaseBarrier empty[kStages];  // in every block of the cluster
};

struct Corner {
  int row;
  int column;
};

/// Calls `work` with the corner of each of this block's tiles. A band of rows meets all the weights before the next
/// band starts, so that it stays in the L2 cache.
template <class Element, class Work>
__device__ __forceinline__ void for_each_tile(const GatedGemm& args, Work work) {
  const int down = (args.rows + kClusterRows - 1) / kClusterRows;
  const int across = (args.width + kSide - 1) / kSide;
  const int band = max(1, kBandBytes / kClusterRows / static_cast<int>(args.depth * sizeof(Element)));
  for (int tile = blockIdx.x / kClusterBlocks; tile < down * across; tile += gridDim.x / kClusterBlocks) {
    const int top = tile / (band * across) * band;
    const int height = min(band, down - top);
    const int in_band = tile - top * across;
    const int rank = blockIdx.x % kClusterBlocks;
    work(Corner{(top + in_band % height) * kClusterRows + rank * kSide, in_band / height * kSide});
  }
}

/// The last step may be partly zeros.
template <class Element>
__device__ int steps_of(const GatedGemm& args) {
  return (args.depth * sizeof(Element) + kStepBytes - 1) / kStepBytes;
}

template <class Element>
__device__ void fetch_tiles(const GatedGemm& args, const BoxMap& x, const BoxMap& weight, Shared& shared) {
  const uint64_t policy = cache_policy(/*evict_first=*/false);
  unsigned started = 0;
  for_each_tile<Element>(args, [&](Corner corner) {
    for (int step = 0; step < steps_of<Element>(args); ++step, ++started) {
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

/// The scales of a thread's sums in FP8. They are asked for as a tile starts, and arrive while it is multiplied.
class RowScales {
 public:
  __device__ RowScales(const GatedGemm& args, Corner corner, WarpScratch& scratch)
      : of_weights_(scratch.weight_scales) {
    const int column = corner.column + lane_index() * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_async(&of_weights_[half][lane_index() * 4], args.weight.scales + half * args.width + column,
                 column < args.width);
    }
    commit_copies();
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      of_rows_[own] = args.x.scales[min(corner.row + first_row_of_warp() + Sums::row(2 * own), args.rows - 1)];
    }
  }

  __device__ void await() const {
    wait_for_copies();
    __syncwarp();
  }

  /// For values[i][j] of the gate's (0) or the up rows' (1) sums.
  __device__ float apply(float sum, int half, int i, int j) const {
#if ORDER == 1
    return sum * of_rows_[j / 2] * of_weights_[half][Sums::column(i, j)];
#elif ORDER == 2
    return sum * (of_rows_[j / 2] * of_weights_[half][Sums::column(i, j)]);
#else
    return sum * of_weights_[half][Sums::column(i, j)] * of_rows_[j / 2];
#endif
  }

 private:
  float (*of_weights_)[kSide];
  float of_rows_[2];
};

struct NoScales {
  __device__ NoScales(const GatedGemm&, Corner, WarpScratch&) {}
  __device__ void await() const {}
  __device__ float apply(float sum, int, int, int) const { return sum; }
};

/// Applies the scales and the activation. The sums are first rounded to bf16, as a GEMM that wrote them would round
/// them. The results pass through shared memory, to be written as whole vectors.
template <Glu kKind, class Scales>
__device__ void write_results(const GatedGemm& args, Corner corner, const Sums& sums, const Scales& scales,
                              Tile<16, 64>& results) {
  const auto activated = [&](int i, int j) {
    const float2 rounded = __bfloat1622float2(__floats2bfloat162_rn(
        scales.apply(sums.values[i][j], 0, i, j), scales.apply(sums.values[kSide / 8 + i][j], 1, i, j)));
    return fast_glu(kKind, rounded.x, rounded.y);
  };
  scales.await();
#pragma unroll
  for (int first = 0; first < kSide; first += 64) {
    Accumulator<64> part;  // all before any store, which the reads of the scales could not pass
#pragma unroll
    for (int e = 0; e < 32; ++e) part.values[e / 4][e % 4] = activated(first / 8 + e / 4, e % 4);
#pragma unroll
    for (int e = 0; e < 32; e += 2) {
      const float* pair = &part.values[e / 4][e % 4];
      *reinterpret_cast<uint32_t*>(results.at(Sums::row(e % 4), Sums::column(e / 4, e % 4))) =
          pack_bf16(pair[0], pair[1]);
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

template <class Element, Glu kKind>
__device__ void multiply_tiles(const GatedGemm& args, Shared& shared) {
  using Scales = std::conditional_t<std::is_same_v<Element, Fp8>, RowScales, NoScales>;
  WarpScratch& scratch = shared.of_warp[threadIdx.x / 32];
  const auto release = [&](unsigned step) {
    __syncwarp();
    if (lane_index() < kClusterBlocks) arrive_in_block(shared.empty[step % kStages], lane_index());
  };
  unsigned done = 0;
  Sums sums;
  for_each_tile<Element>(args, [&](Corner corner) {
    const Scales scales(args, corner, scratch);
#pragma unroll 1
    for (int step = 0; step < steps_of<Element>(args); ++step, ++done) {
      const Stage& stage = shared.stages[done % kStages];
      shared.full[done % kStages].await(done / kStages);
      WideMma::multiply_transposed<Element>(sums, stage.x, stage.weights, /*accumulate=*/step > 0);
      WideMma::wait<1>();
      if (step > 0) release(done - 1);
    }
    WideMma::wait<0>(sums);
    release(done - 1);
    write_results<kKind>(args, corner, sums, scales, scratch.results);
  });
}

template <class Mma, class Element, Glu kKind>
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
      if (threadIdx.x % 128 == 0) fetch_tiles<Element>(args, x, weight, shared);
      __syncwarp();
    } else {
      take_registers<232>();
      multiply_tiles<Element, kKind>(args, shared);
    }
    sync_cluster();  // no block may end while another still signals it
  }
}

template <Glu kKind, class Element>
void launch_with(const GatedGemm& args, const Element* x, const Element* weight, Stream stream) {
  const int64_t tiles = ceil_div(args.rows, kClusterRows) * ceil_div(args.width, kSide);
  const int64_t clusters = std::min<int64_t>(tiles, args.multiprocessors / kClusterBlocks);
  const int64_t row_bytes = args.depth * sizeof(Element);
  launch_clusters(gated_gemm<WideMma, Element, kKind>, clusters, kThreads, sizeof(Shared), stream, args,
                  map_boxes(x, args.rows, row_bytes, kSide), map_boxes(weight, 2 * args.width, row_bytes, kSide));
}

template <Glu kKind>
void launch_for(const GatedGemm& args, Stream stream) {
  if (args.x.values != nullptr) return launch_with<kKind>(args, args.x.values, args.weight.values, stream);
  launch_with<kKind>(args, args.x.codes, args.weight.codes, stream);
}

}  // namespace

void run(const GatedGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  if (arguments.kind == Glu::kSwiGlu) return launch_for<Glu::kSwiGlu>(arguments, stream);
  if (arguments.kind == Glu::kGeGlu) return launch_for<Glu::kGeGlu>(arguments, stream);
  launch_for<Glu::kClampedSwiGlu>(arguments, stream);
}

}  // namespace blockdraft::kernels
