// An online softmax over tiles of keys. One tile's softmax overlaps the product with the previous tile's values.
#include "kernels/anchor_attention/query_tile.cuh"

namespace blockdraft::kernels::anchor_attention {
namespace {

/// The running softmax of a thread's two rows.
template <int D>
class Softmax {
 public:
  /// Turns scores into weights relative to the largest score so far.
  template <int Keys>
  __device__ void weigh(Accumulator<Keys>& scores) {
    float largest[2] = {-INFINITY, -INFINITY};
    for_each(scores, [&](float score, int half, int) { largest[half] = fmaxf(largest[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peak_[half], row_max(largest[half]) * kScaleToBase2<D>);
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
  __device__ void rescale(Accumulator<D>& sums) const {
    for_each(sums, [&](float& sum, int half, int) { sum *= decay_[half]; });
  }

  __device__ void normalize(Accumulator<D>& sums) {
    for (float& total : total_) total = row_sum(total);
    const float factors[2] = {fast_reciprocal(total_[0]), fast_reciprocal(total_[1])};
    for_each(sums, [&](float& sum, int half, int) { sum *= factors[half]; });
  }

  /// After normalize.
  __device__ float log_sum_exp(int half) const { return peak_[half] + __log2f(total_[half]); }

 private:
  float peak_[2] = {-1e30F, -1e30F};  // finite, since a row may see nothing of its first tiles
  float total_[2] = {};
  float decay_[2] = {};
};

template <class Products, int D>
struct Forward {
  static constexpr int kKeys = kOnHopper<Products> ? 128 : 64;
  static constexpr int kStages = 3;
  using Pipeline = PipelineFor<Products, kStages>;

  struct Stage {
    Tile<kKeys, D> keys;
    Tile<kKeys, D> previous_values;
  };
  using Shared = Stage[kStages];

  __device__ static void run(const AnchorAttention& args, Shared& stages) {
    const KeyTiles<kKeys> tiles(args);
    const auto fetch_step = [&](int step) {
      Stage& stage = stages[step % kStages];
      if (step < tiles.count()) tiles.template fetch_keys<Pipeline::kCopyThreads>(stage.keys, step);
      if (step > 0) tiles.template fetch_values<Pipeline::kCopyThreads>(stage.previous_values, step - 1);
    };
    Pipeline::run(tiles.count() + 1, fetch_step, [&](const auto& pipeline) { compute(args, tiles, stages, pipeline); });
  }

  template <class Steps>
  __device__ static void compute(const AnchorAttention& args, const KeyTiles<kKeys>& tiles, const Shared& stages,
                                 const Steps& pipeline) {
    const Query rows[2] = {{args, 0}, {args, 1}};
    const Operand<D> queries = load_rows<D>([&](int half) { return args.queries + rows[half].index(args) * D; });
    Softmax<D> softmax;
    Accumulator<kKeys> scores;
    Accumulator<D> out;
    // This begins a step, not ends one: within a loop's body the compiler would move the wait above the softmax.
    const auto advance_to = [&](int step) {
      Products::template wait<0>(out, scores);
      pipeline.release(step - 1);
      const Operand<kKeys> weights(scores);
      softmax.rescale(out);
      pipeline.await(step);
      return weights;
    };

    pipeline.await(0);
    Products::assign_transposed(scores, queries, stages[0].keys);
    pipeline.pass(0);
    Products::template wait<0>(scores);
    tiles.hide(scores, rows, 0);
    softmax.weigh(scores);
    for (int tile = 1; tile < tiles.count(); ++tile) {
      const Operand<kKeys> weights = advance_to(tile);
      Products::assign_transposed(scores, queries, stages[tile % kStages].keys);
      Products::add(out, weights, stages[tile % kStages].previous_values);
      pipeline.pass(tile);
      Products::template wait<1>(scores);
      tiles.hide(scores, rows, tile);
      softmax.weigh(scores);
    }
    Products::add(out, advance_to(tiles.count()), stages[tiles.count() % kStages].previous_values);
    pipeline.pass(tiles.count());
    Products::template wait<0>(out);

    softmax.normalize(out);
    store_rows(Operand<D>(out),
               [&](int half) { return rows[half].real ? args.out + rows[half].index(args) * D : nullptr; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half].real && lane_index() % 4 == 0)
        args.log_sum_exp[rows[half].index(args)] = softmax.log_sum_exp(half);
    }
  }
};

}  // namespace
}  // namespace blockdraft::kernels::anchor_attention

void blockdraft::kernels::run(const AnchorAttention& arguments, Stream stream) {
  using namespace anchor_attention;
  launch_tiles<Forward>(arguments, query_tiles(arguments), arguments, stream);
}
