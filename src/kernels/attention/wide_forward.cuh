// Attention's forward kernel for heads of 512, whose results do not fit one warp's registers. Two warps share 16 rows.
// Each holds half of the columns of their queries and of their result, and they add up their scores in shared memory.
#pragma once

#include "kernels/attention/forward.cuh"

namespace blockdraft::kernels::attention {

constexpr int kWideHead = 512;

template <class Mask, int Keys, int Stages>
struct WideForward {
  using Arguments = typename Mask::Arguments;
  static constexpr int kColumns = kWideHead / 2;  // of a warp
  static constexpr int kQueries = kRows / 2;
  using Pipeline = LockstepPipeline<Stages, 0>;
  using Tiles = KeyTiles<Mask, Keys, 0, kQueries>;

  struct Shared {
    Tile<Keys, kWideHead> keys[Stages];
    Tile<Keys, kWideHead> values[Stages];
    float scores[Keys / 2][kComputeThreads];
  };

  static void enqueue(const Arguments& args, Stream stream) {
    launch(attention_kernel<WideForward, WarpMma, Arguments>, QueryTile<Mask, kQueries>::count(args), kComputeThreads,
           sizeof(Shared), stream, args);
  }

  __device__ static void run(const Arguments& args, Shared& shared) {
    const auto fetch_step = [&](const Tiles& tiles, int step, int stage) {
      tiles.template fetch_keys<kComputeThreads>(shared.keys[stage], step);
      tiles.template fetch_values<kComputeThreads>(shared.values[stage], step);
    };
    Pipeline::run(Tiles::of_thread_block(args), fetch_step,
                  [&](const Tiles& tiles, const auto& pipeline) { compute(args, tiles, shared, pipeline); });
  }

  /// The barrier that begins the next step keeps its scores from overwriting these too early.
  __device__ static void add_other_half(Accumulator<Keys>& scores, Shared& shared) {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) shared.scores[i][threadIdx.x] = scores.values[i / 4][i % 4];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i)
      scores.values[i / 4][i % 4] += shared.scores[i][threadIdx.x ^ (kComputeThreads / 2)];
  }

  template <class Steps>
  __device__ static void compute(const Arguments& args, const Tiles& tiles, Shared& shared, const Steps& pipeline) {
    const int part = threadIdx.x / (kComputeThreads / 2);
    const auto row = [&](int half) { return tiles.queries()[row_of_thread(half) % kQueries]; };
    const Visible rows[2] = {Mask::seen_by(args, row(0).token), Mask::seen_by(args, row(1).token)};
    const Operand<kColumns> queries =
        load_rows<kColumns>([&](int half) { return row(half).template in<kWideHead>(args.queries) + part * kColumns; });
    Softmax<kWideHead> softmax;
    Accumulator<kColumns> out;
    for (int tile = 0; tile < tiles.count(); ++tile) {
      pipeline.await(tile);
      Accumulator<Keys> scores;
      multiply_transposed(scores, queries, shared.keys[pipeline.stage(tile)].template part<kColumns>(part));
      add_other_half(scores, shared);
      tiles.hide(scores, rows, tile);
      softmax.weigh(scores);
      softmax.rescale(out);
      multiply(out, Operand<Keys>(scores), shared.values[pipeline.stage(tile)].template part<kColumns>(part));
    }
    softmax.add_sinks(Mask::sinks(args), [&](int half) { return row(half).head; });
    softmax.normalize(out);
    store_results<Mask, kWideHead>(args, Operand<kColumns>(out), row, part * kColumns);
  }
};

/// Hopper has the shared memory for more keys at a time.
template <class Mask>
void launch_wide_forward(const typename Mask::Arguments& args, Stream stream) {
  using Portable = WideForward<Mask, 16, 2>;
  static_assert(sizeof(typename Portable::Shared) <= kPortableSharedBytes);
  args.options.hopper ? WideForward<Mask, 32, 3>::enqueue(args, stream) : Portable::enqueue(args, stream);
}

}  // namespace blockdraft::kernels::attention
