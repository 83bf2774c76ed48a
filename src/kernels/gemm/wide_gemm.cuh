// The main loop of a Hopper GEMM, for kernels that add an epilogue. The blocks of a cluster take neighbouring rows of x
// and the same weights, of which each fetches a part for all. There is a block for each multiprocessor, which takes
// tiles in turn. Two warpgroups multiply, and one thread of a third fetches, running ahead into the next tile.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/wide_gemm.h"
#include "kernels/hopper/cluster.cuh"
#include "kernels/hopper/wide_mma.cuh"

namespace blockdraft::kernels::wide {

constexpr int kMultiplyingWarps = 8;
constexpr int kThreads = 3 * 128;
constexpr int kStages = 4;
constexpr int kHalf = kWideTileColumns / 2;
constexpr int kStepBytes = WideMma::kDepth * sizeof(Bf16);  // of each row of both operands
constexpr int kClusterRows = kClusterBlocks * kWideTileRows;
constexpr int kBandBytes = 20 << 20;  // of x; less than half of the L2 cache
constexpr int kPartColumns = 64;      // that a warp writes at a time

static_assert(kClusterBlocks <= 2 && kWideClusterBlocks % kClusterBlocks == 0);  // a block fetches half of the weights

using Sums = WideMma::Sums;

/// A tile's weights are two runs of kHalf rows. The first starts at the tile's column.
struct Problem {
  BoxMap x;
  BoxMap weight;
  int rows;
  int row_bytes;  // of both operands
  int tiles_across;
  int tiles_apart;   // rows of the weight, from one tile's first run to the next tile's
  int halves_apart;  // the same, from a tile's first run to its second

  /// The last may be partly zeros.
  __device__ int steps() const { return ceil_div(row_bytes, kStepBytes); }
};

/// Two FP8 codes take the room of one bf16, so these tiles serve both.
struct Stage {
  Tile<kWideTileRows, WideMma::kDepth> x;
  Tile<kWideTileColumns, WideMma::kDepth> weights;
};

struct Shared {
  Stage stages[kStages];
  Tile<16, kPartColumns> results[kMultiplyingWarps];  // apart, so that no warp waits for another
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
__device__ __forceinline__ void for_each_tile(const Problem& problem, Work work) {
  const int down = (problem.rows + kClusterRows - 1) / kClusterRows;
  const int across = problem.tiles_across;
  const int band = max(1, kBandBytes / kClusterRows / problem.row_bytes);
  for (int tile = blockIdx.x / kClusterBlocks; tile < down * across; tile += gridDim.x / kClusterBlocks) {
    const int top = tile / (band * across) * band;
    const int height = min(band, down - top);
    const int in_band = tile - top * across;
    const int rank = blockIdx.x % kClusterBlocks;
    work(
        Corner{(top + in_band % height) * kClusterRows + rank * kWideTileRows, in_band / height * problem.tiles_apart});
  }
}

__device__ inline void fetch_tiles(const Problem& problem, Shared& shared) {
  const uint64_t policy = cache_policy(/*evict_first=*/false);
  unsigned started = 0;
  for_each_tile(problem, [&](Corner corner) {
    for (int step = 0; step < problem.steps(); ++step, ++started) {
      Stage& stage = shared.stages[started % kStages];
      PhaseBarrier& full = shared.full[started % kStages];
      shared.empty[started % kStages].await(started / kStages - 1);
      full.arrive_expecting(sizeof(Stage));
      for (int half = blockIdx.x % kClusterBlocks; half < 2; half += kClusterBlocks) {
        multicast_box_async(stage.weights.at(half * kHalf, 0), problem.weight,
                            corner.column + half * problem.halves_apart, step * kStepBytes, full);
      }
      copy_box_async(&stage.x, problem.x, corner.row, step * kStepBytes, full, policy);
    }
  });
}

/// A multiplying thread's place in the steps of its block's tiles.
template <class Element>
class Multiplier {
 public:
  __device__ Multiplier(const Problem& problem, Shared& shared) : steps_(problem.steps()), shared_(shared) {}

  /// Starts this tile's steps up to `end`. The last of them is still running on return.
  __device__ void advance(Sums& sums, int end) {
#pragma unroll 1
    for (; in_tile_ < end; ++in_tile_, ++done_) {
      const Stage& stage = shared_.stages[done_ % kStages];
      shared_.full[done_ % kStages].await(done_ / kStages);
      WideMma::add_transposed<Element>(sums, stage.x, stage.weights);
      WideMma::wait<1>();
      if (in_tile_ > 0) release(done_ - 1);
    }
  }

  /// Completes this tile's sums, and moves on to the next tile.
  __device__ void finish(Sums& sums) {
    advance(sums, steps_);
    WideMma::wait<0>(sums);
    release(done_ - 1);
    in_tile_ = 0;
  }

 private:
  __device__ void release(unsigned step) {
    __syncwarp();
    if (lane_index() < kClusterBlocks) arrive_in_block(shared_.empty[step % kStages], lane_index());
  }

  int steps_;
  Shared& shared_;
  int in_tile_ = 0;
  unsigned done_ = 0;
};

/// Calls write(place, vector) for one part of a warp's results, in the tile at `corner`. They pass through shared
/// memory, to become whole vectors.
template <int N, class Write>
__device__ void write_part(const Operand<N>& results, int part, Corner corner, Shared& shared, Write write) {
  Tile<16, kPartColumns>& tile = shared.results[threadIdx.x / 32];
#pragma unroll
  for (int first = 0; first < kPartColumns; first += 16) {
    store_matrices(tile.at(lane_index() % 16, first + lane_index() / 16 * 8),
                   results.squares[(part * kPartColumns + first) / 16]);
  }
  __syncwarp();
  const int column = lane_index() % 8 * kVectorSize;
#pragma unroll
  for (int top = 0; top < 16; top += 4) {
    const int row = top + lane_index() / 8;
    write(Corner{corner.row + first_row_of_warp() + row, corner.column + part * kPartColumns + column},
          load_packed(tile.at(row, column)));
  }
  __syncwarp();
}

/// The body of a kernel. The multiplying warpgroups call `multiply`.
template <class Multiply>
__device__ __forceinline__ void run_block(const Problem& problem, Shared& shared, Multiply multiply) {
  if (threadIdx.x == 0) {
    for (PhaseBarrier& barrier : shared.full) barrier.set_up(1);
    for (PhaseBarrier& barrier : shared.empty) barrier.set_up(kClusterBlocks * kMultiplyingWarps);
    publish_barriers();
  }
  sync_cluster();
  if (warpgroup_index() == 2) {
    give_up_registers<24>();
    if (threadIdx.x % 128 == 0) fetch_tiles(problem, shared);
    __syncwarp();
  } else {
    take_registers<240>();
    multiply();
  }
  sync_cluster();  // no block may end while another still signals it
}

/// `Memory` is the kernel's shared memory.
template <class Memory, class Arguments>
void launch_blocks(void (*kernel)(Arguments, Problem), const Arguments& args, const Problem& problem, Stream stream) {
  static_assert(sizeof(Memory) <= 227 * 1024);
  const int64_t tiles = ceil_div(problem.rows, kClusterRows) * problem.tiles_across;
  const int64_t clusters = std::min<int64_t>(tiles, args.multiprocessors / kClusterBlocks);
  launch_clusters(kernel, clusters, kThreads, sizeof(Memory), stream, args, problem);
}

}  // namespace blockdraft::kernels::wide
