// Attention's forward kernel, for any Mask. As in FlashAttention, a tile of queries runs an online softmax over tiles
// of keys. The softmax of one tile overlaps the multiplication by the previous tile's values.
#pragma once

#include "kernels/attention/results.cuh"

namespace blockdraft::kernels::attention {

/// The running softmax of a thread's two rows.
template <int D>
class Softmax {
 public:
  /// Turns scores into weights, exp2(score - peak). The peak rises to the largest score only when that exceeds it by
  /// kSlack, so most tiles need no rescaling.
  template <int Keys>
  __device__ void weigh(Accumulator<Keys>& scores) {
    float largest[2] = {-INFINITY, -INFINITY};
    for_each(scores, [&](float score, int half, int) { largest[half] = fmaxf(largest[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float latest = row_max(largest[half]) * kScaleToBase2<D>;
      const float peak = latest > peak_[half] + kSlack ? latest : peak_[half];
      decay_[half] = fast_exp2(peak_[half] - peak);
      peak_[half] = peak;
      total_[half] *= decay_[half];
    }
    for_each(scores, [&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, kScaleToBase2<D>, -peak_[half]));
      total_[half] += score;
    });
  }

  /// Brings the sums of earlier tiles to the scale of the latest weights.
  template <int N>
  __device__ void rescale(Accumulator<N>& sums) const {
    if (__all_sync(~0u, decay_[0] == 1 && decay_[1] == 1)) return;
    for_each(sums, [&](float& sum, int half, int) { sum *= decay_[half]; });
  }

  /// After the last tile. `head(half)` is that of each row.
  template <class Head>
  __device__ void add_sinks(const float* sinks, Head head) {
    if (sinks == nullptr || lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) total_[half] += fast_exp2(sinks[head(half)] * kLog2E - peak_[half]);
  }

  template <int N>
  __device__ void normalize(Accumulator<N>& sums) {
    for (float& total : total_) total = row_sum(total);
    const float factors[2] = {fast_reciprocal(total_[0]), fast_reciprocal(total_[1])};
    for_each(sums, [&](float& sum, int half, int) { sum *= factors[half]; });
  }

  /// Valid only after `normalize`.
  __device__ float log_sum_exp(int half) const { return peak_[half] + __log2f(total_[half]); }

 private:
  static constexpr float kSlack = 6;

  float peak_[2] = {-1e30F, -1e30F};  // finite, since a row may see nothing of its first tiles
  float total_[2] = {};
  float decay_[2] = {};
};

template <class Mask, class Mma, int D, bool Narrow>
struct Forward {
  using Arguments = typename Mask::Arguments;
  static constexpr int kMostKeys = kOnHopper<Mma> ? (D == 256 ? 48 : 128) : (D == 256 ? 32 : 64);
  static constexpr int kKeys = Narrow ? kMostKeys / 2 : kMostKeys;
  static constexpr int kStages = 3;
  static constexpr bool kSharesQueries = kOnHopper<Mma> && D == 256;  // in shared memory, as registers are short
  using Pipeline = PipelineFor<Mma, kStages>;
  using Tiles = KeyTiles<Mask, kKeys, 1>;

  struct Stage {
    Tile<kKeys, D> keys;
    Tile<kKeys, D> previous_values;
  };
  struct Ring {
    Stage stages[kStages];
  };
  struct RingAndQueries : Ring {
    Tile<kRows, D> queries;
  };
  using Shared = std::conditional_t<kSharesQueries, RingAndQueries, Ring>;

  __device__ static void run(const Arguments& args, Shared& shared) {
    const auto fetch_step = [&](const Tiles& tiles, int step, int index) {
      Stage& stage = shared.stages[index];
      if (step < tiles.count()) tiles.template fetch_keys<Pipeline::kCopyThreads>(stage.keys, step);
      if (step > 0) tiles.template fetch_values<Pipeline::kCopyThreads>(stage.previous_values, step - 1);
    };
    Pipeline::run(Tiles::of_thread_block(args), fetch_step,
                  [&](const Tiles& tiles, const auto& pipeline) { compute(args, tiles, shared, pipeline); });
  }

  /// Loads the queries into registers, or into a shared tile that is ready after the next barrier.
  template <class Row>
  __device__ static decltype(auto) load_queries(Shared& shared, Row row) {
    if constexpr (kSharesQueries) {
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        const int column = i / 2 * 32 + lane_index() % 4 * 8;
        copy_async(shared.queries.at(row_of_thread(i % 2), column), row(i % 2) + column);
      }
      commit_copies();
      wait_for_copies();
      publish_to_warpgroups();
      return (shared.queries);
    } else {
      return load_rows<D>(row);
    }
  }

  template <class Steps>
  __device__ static void compute(const Arguments& args, const Tiles& tiles, Shared& shared, const Steps& pipeline) {
    const auto stage = [&](int step) -> const Stage& { return shared.stages[pipeline.stage(step)]; };
    const auto row = [&](int half) { return tiles.queries()[row_of_thread(half)]; };
    const Visible rows[2] = {Mask::seen_by(args, row(0).token), Mask::seen_by(args, row(1).token)};
    const auto& queries = load_queries(shared, [&](int half) { return row(half).template in<D>(args.queries); });
    Softmax<D> softmax;
    Accumulator<kKeys> scores;
    Accumulator<D> out;
    // The wait is at the start of a step: at the end of the loop's body, the compiler would move it above the softmax.
    const auto advance_to = [&](int step) {
      Mma::template wait<0>(out, scores);
      pipeline.release(step - 1);
      const Operand<kKeys> weights(scores);
      softmax.rescale(out);
      pipeline.await(step);
      return weights;
    };

    pipeline.await(0);
    Mma::assign_transposed(scores, queries, stage(0).keys);
    Mma::template wait<0>(scores);
    tiles.hide(scores, rows, 0);
    softmax.weigh(scores);
    for (int tile = 1; tile < tiles.count(); ++tile) {
      const Operand<kKeys> weights = advance_to(tile);
      Mma::assign_transposed(scores, queries, stage(tile).keys);
      Mma::add(out, weights, stage(tile).previous_values);
      Mma::template wait<1>(scores);
      tiles.hide(scores, rows, tile);
      softmax.weigh(scores);
    }
    Mma::add(out, advance_to(tiles.count()), stage(tiles.count()).previous_values);
    Mma::template wait<0>(out);
    pipeline.release(tiles.count());

    softmax.add_sinks(Mask::sinks(args), [&](int half) { return row(half).head; });
    softmax.normalize(out);
    store_results<Mask, D>(args, Operand<D>(out), row);
    if (Mask::log_sum_exp(args) == nullptr || lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half).real) Mask::log_sum_exp(args)[row(half).index(args.heads)] = softmax.log_sum_exp(half);
    }
  }
};

template <class Mask, bool Narrow>
struct ForwardWith {
  template <int D>
  static constexpr bool kNarrow = Narrow && has_narrow_tiles(D);
  template <class Mma, int D>
  using Kernel = Forward<Mask, Mma, D, kNarrow<D>>;
};

template <class Mask, int... Sizes>
void launch_forward(const typename Mask::Arguments& args, Stream stream) {
  const dim3 grid = QueryTile<Mask>::thread_blocks(args);
  if (args.options.narrow_tiles)
    return launch_tiles<ForwardWith<Mask, true>::template Kernel, Sizes...>(args, grid, args, stream);
  launch_tiles<ForwardWith<Mask, false>::template Kernel, Sizes...>(args, grid, args, stream);
}

}  // namespace blockdraft::kernels::attention
