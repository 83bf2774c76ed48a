// The first kernel of anchor attention's backward pass: the gradient of the queries. It walks the keys as the forward
// pass does, and recomputes the softmax. Leaving keys and values to a second kernel costs two more GEMMs, but each
// output then has one writer, so no atomic additions change the order of sums.
#include "kernels/attention/anchor_mask.cuh"

namespace blockdraft::kernels::attention {
namespace {

/// The dot product of a row of `a` with the same row of `b`.
template <int D>
__device__ float dot_rows(const Operand<D>& a, const Operand<D>& b, int half) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < D / 8; ++i) {
    const uint32_t x = a.squares[i / 2][i % 2 * 2 + half];
    const uint32_t y = b.squares[i / 2][i % 2 * 2 + half];
    sum = fmaf(__uint_as_float(x << 16), __uint_as_float(y << 16), sum);
    sum = fmaf(__uint_as_float(x & 0xffff0000), __uint_as_float(y & 0xffff0000), sum);
  }
  return row_sum(sum);
}

__device__ void write_notes(const AttentionNotes& notes, const AnchorAttention& args, const Query& row,
                            const Visible& seen, float mean_grad) {
  if (!row.real || lane_index() % 4 != 0) return;
  notes.mean_grads[row.index(args.heads)] = mean_grad;
  if (row.head > 0) return;
  notes.visible[row.token] = seen.tokens;
  notes.visible[args.blocks * args.block_size + row.token] = seen.slots;
}

template <class Mma, int D>
struct QueryGradients {
  static constexpr int kKeys = 64;
  static constexpr int kStages = kOnHopper<Mma> ? 4 : 3;
  using Pipeline = PipelineFor<Mma, kStages, 1>;
  using Tiles = KeyTiles<AnchorMask, kKeys>;

  struct Stage {
    Tile<kKeys, D> keys;  // read for two steps
    Tile<kKeys, D> values;
  };
  using Shared = Stage[kStages];

  __device__ static void run(const AnchorAttentionQueryGradients& backward, Shared& stages) {
    const auto fetch_step = [&](const Tiles& tiles, int tile, int stage) {
      tiles.template fetch_keys<Pipeline::kCopyThreads>(stages[stage].keys, tile);
      tiles.template fetch_values<Pipeline::kCopyThreads>(stages[stage].values, tile);
    };
    Pipeline::run(Tiles::of_thread_block(backward.forward), fetch_step,
                  [&](const Tiles& tiles, const auto& pipeline) { compute(backward, tiles, stages, pipeline); });
  }

  template <class Steps>
  __device__ static void compute(const AnchorAttentionQueryGradients& backward, const Tiles& tiles,
                                 const Shared& stages, const Steps& pipeline) {
    const AnchorAttention& args = backward.forward;
    const auto stage = [&](int tile) -> const Stage& { return stages[pipeline.stage(tile)]; };
    const auto row = [&](int half) { return tiles.queries()[row_of_thread(half)]; };
    const auto load = [&](const Heads<const Bf16>& heads) {
      return load_rows<D>([&](int half) { return row(half).template in<D>(heads); });
    };
    const Visible rows[2] = {AnchorMask::seen_by(args, row(0).token), AnchorMask::seen_by(args, row(1).token)};
    const float log_sum_exp[2] = {args.log_sum_exp[row(0).index(args.heads)],
                                  args.log_sum_exp[row(1).index(args.heads)]};
    const Operand<D> queries = load(args.queries);
    const Operand<D> grad_out = load({backward.grad_out, args.heads * D});
    const Operand<D> out = load({args.out, args.heads * D});
    const float mean_grad[2] = {dot_rows(out, grad_out, 0), dot_rows(out, grad_out, 1)};
    write_notes(backward.notes, args, row(0), rows[0], mean_grad[0]);
    write_notes(backward.notes, args, row(1), rows[1], mean_grad[1]);

    Accumulator<kKeys> weights;
    Accumulator<kKeys> grads;  // of the weights, then of the scores
    const auto start_mmas = [&](int tile) {
      pipeline.await(tile);
      Mma::assign_transposed(weights, queries, stage(tile).keys);
      Mma::assign_transposed(grads, grad_out, stage(tile).values);
    };
    const auto weigh = [&](int tile) {
      tiles.hide(weights, rows, tile);
      for_each(weights, [&](float& x, int half, int) { x = fast_exp2(fmaf(x, kScaleToBase2<D>, -log_sum_exp[half])); });
    };
    const auto through_softmax = [&] {
      for_each(grads, weights,
               [&](float& grad, float weight, int half, int) { grad = weight * (grad - mean_grad[half]); });
    };
    start_mmas(0);
    Mma::template wait<0>(weights, grads);
    weigh(0);
    through_softmax();

    Accumulator<D> grad_queries;
    for (int tile = 1; tile < tiles.count(); ++tile) {
      Mma::template wait<0>(grad_queries, grads);
      if (tile > 1) pipeline.release(tile - 2);
      const Operand<kKeys> grad_scores(grads);
      start_mmas(tile);
      Mma::add(grad_queries, grad_scores, stage(tile - 1).keys);
      Mma::template wait<2>(weights);
      weigh(tile);
      Mma::template wait<1>(grads, weights);
      through_softmax();
    }
    Mma::template wait<0>(grad_queries, grads);
    Mma::add(grad_queries, Operand<kKeys>(grads), stage(tiles.count() - 1).keys);
    Mma::template wait<0>(grad_queries);
    if (tiles.count() > 1) pipeline.release(tiles.count() - 2);
    pipeline.release(tiles.count() - 1);

    for_each(grad_queries, [](float& grad, int, int) { grad *= kScale<D>; });
    store_rows(Operand<D>(grad_queries),
               [&](int half) { return row(half).real ? row(half).template in<D>(backward.grad_queries) : nullptr; });
  }
};

}  // namespace
}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const AnchorAttentionQueryGradients& arguments, Stream stream) {
  using namespace attention;
  launch_tiles<QueryGradients, 64, 128>(arguments.forward, QueryTile<AnchorMask>::thread_blocks(arguments.forward),
                                        arguments, stream);
}
