// The first half of the backward pass walks the keys as the forward pass does, and recomputes the weights. Each half
// owns the rows that it sums, which costs two more products than a single pass but needs no atomics.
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

__device__ void write_notes(const AttentionNotes& notes, const AnchorAttention& args, const Query<AnchorMask>& row,
                            float mean_grad) {
  if (!row.real || lane_index() % 4 != 0) return;
  notes.mean_grads[row.index(args)] = mean_grad;
  if (row.head > 0) return;
  notes.visible[row.slot] = row.seen.tokens;
  notes.visible[args.blocks * args.block_size + row.slot] = row.seen.slots;
}

template <class Products, int D>
struct QueryGradients {
  static constexpr int kKeys = 64;
  static constexpr int kStages = kOnHopper<Products> ? 4 : 3;
  using Pipeline = PipelineFor<Products, kStages, 1>;

  struct Stage {
    Tile<kKeys, D> keys;  // read for two steps
    Tile<kKeys, D> values;
  };
  using Shared = Stage[kStages];

  __device__ static void run(const AnchorAttentionQueryGradients& backward, Shared& stages) {
    const KeyTiles<AnchorMask, kKeys> tiles(backward.forward);
    const auto fetch_step = [&](int tile) {
      tiles.template fetch_keys<Pipeline::kCopyThreads>(stages[tile % kStages].keys, tile);
      tiles.template fetch_values<Pipeline::kCopyThreads>(stages[tile % kStages].values, tile);
    };
    Pipeline::run(tiles.count(), fetch_step, [&](const auto& pipeline) { compute(backward, tiles, stages, pipeline); });
  }

  template <class Steps>
  __device__ static void compute(const AnchorAttentionQueryGradients& backward,
                                 const KeyTiles<AnchorMask, kKeys>& tiles, const Shared& stages,
                                 const Steps& pipeline) {
    const AnchorAttention& args = backward.forward;
    const Query<AnchorMask> rows[2] = {{args, 0}, {args, 1}};
    const auto load = [&](const Bf16* tensor) {
      return load_rows<D>([&](int half) { return tensor + rows[half].index(args) * D; });
    };
    const Operand<D> queries =
        load_rows<D>([&](int half) { return head_at<D>(args.queries, rows[half].slot, rows[half].head); });
    const Operand<D> grad_out = load(backward.grad_out);
    const Operand<D> out = load(args.out);
    const float log_sum_exp[2] = {args.log_sum_exp[rows[0].index(args)], args.log_sum_exp[rows[1].index(args)]};
    const float mean_grad[2] = {dot_rows(out, grad_out, 0), dot_rows(out, grad_out, 1)};
    write_notes(backward.notes, args, rows[0], mean_grad[0]);
    write_notes(backward.notes, args, rows[1], mean_grad[1]);

    Accumulator<kKeys> weights;
    Accumulator<kKeys> grads;  // of the weights, then of the scores
    const auto start_products = [&](int tile) {
      pipeline.await(tile);
      Products::assign_transposed(weights, queries, stages[tile % kStages].keys);
      Products::assign_transposed(grads, grad_out, stages[tile % kStages].values);
    };
    const auto weigh = [&](int tile) {
      tiles.hide(weights, rows, tile);
      for_each(weights, [&](float& x, int half, int) { x = fast_exp2(fmaf(x, kScaleToBase2<D>, -log_sum_exp[half])); });
    };
    const auto through_softmax = [&] {
      for_each(grads, weights,
               [&](float& grad, float weight, int half, int) { grad = weight * (grad - mean_grad[half]); });
    };
    start_products(0);
    Products::template wait<0>(weights, grads);
    weigh(0);
    through_softmax();

    Accumulator<D> grad_queries;
    for (int tile = 1; tile < tiles.count(); ++tile) {
      Products::template wait<0>(grad_queries, grads);
      if (tile > 1) pipeline.release(tile - 2);
      const Operand<kKeys> grad_scores(grads);
      start_products(tile);
      Products::add(grad_queries, grad_scores, stages[(tile - 1) % kStages].keys);
      Products::template wait<2>(weights);
      weigh(tile);
      Products::template wait<1>(grads, weights);
      through_softmax();
    }
    Products::template wait<0>(grad_queries, grads);
    Products::add(grad_queries, Operand<kKeys>(grads), stages[(tiles.count() - 1) % kStages].keys);
    Products::template wait<0>(grad_queries);

    for_each(grad_queries, [](float& grad, int, int) { grad *= kScale<D>; });
    store_rows(Operand<D>(grad_queries), [&](int half) {
      return rows[half].real ? head_at<D>(backward.grad_queries, rows[half].slot, rows[half].head) : nullptr;
    });
  }
};

}  // namespace
}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const AnchorAttentionQueryGradients& arguments, Stream stream) {
  using namespace attention;
  launch_tiles<QueryGradients, 64, 128>(arguments.forward, query_tiles<AnchorMask>(arguments.forward), arguments,
                                        stream);
}
